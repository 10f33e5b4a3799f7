//! An EC2 instance was over one of its network allowances.

use super::{Account, Cause, Inquest, nic_ring_full::counter};
use crate::explain::case::Kind;

pub const CAUSE: Cause =
    Cause { name: "nic_allowance", holds: |inquest| inquest.case.key.kind == Kind::NicAllowance, tell };

fn tell(inquest: &Inquest) -> Account {
    let larger = "Use a larger instance type, or spread the traffic over more nodes.";
    let (allowance, fix) = match inquest.case.reason().trim_start_matches("NIC_ALLOWANCE_") {
        "BW_IN" => ("inbound bandwidth", larger),
        "BW_OUT" => ("outbound bandwidth", larger),
        "PPS" => ("packets a second", larger),
        "CONNTRACK" => ("tracked connections", "Reuse connections, or use a larger instance type."),
        _ => (
            "packets to Amazon's DNS, time and metadata services",
            "Cache DNS on the node, as NodeLocal DNSCache does.",
        ),
    };
    Account {
        why: format!(
            "The instance was over its allowance of {allowance}. AWS counts packets that it queued too, so fewer may be lost."
        ),
        evidence: counter(inquest).into_iter().collect(),
        fix: fix.into(),
    }
}
