//! One CPU received everything, and was not enough.

use super::{Account, Cause, Inquest, rx_path_slow::hottest};
use crate::{
    explain::{case::Kind, receiving::Busiest, words::percent},
    model::{Evidence, Limit},
};

pub const CAUSE: Cause = Cause { name: "rx_one_cpu", holds, tell };

/// A ring can overflow for many reasons, so its CPU must have had no time to spare.
fn holds(inquest: &Inquest) -> bool {
    let least = match inquest.case.key.kind {
        Kind::Backlog => 0.4,
        Kind::NicRing => 0.9,
        _ => return false,
    };
    inquest
        .case
        .receiving
        .busiest()
        .is_some_and(|own| own.busy >= least && own.of_all >= 0.8 && own.other_cpus > 0)
}

/// The length of a CPU's backlog.
pub fn backlog(inquest: &Inquest) -> Option<Evidence> {
    let Some(&Limit::Backlog { limit }) = inquest.case.limit() else { return None };
    Some(
        Evidence::new(format!("Each CPU's backlog holds {limit} packets (net.core.netdev_max_backlog)."))
            .with("limit", limit),
    )
}

fn tell(inquest: &Inquest) -> Account {
    let receiving = &inquest.case.receiving;
    let Some(Busiest { cpu, busy, of_all, .. }) = receiving.busiest() else { return Account::default() };
    Account {
        why: format!("CPU {cpu} did {} of all receive work, which took {} of its time, and fell behind.", percent(of_all), percent(busy)),
        evidence: receiving.evidence().into_iter().chain(backlog(inquest)).chain([hottest(inquest, None)]).collect(),
        fix: "Spread the work: add NIC queues and send their interrupts to different CPUs, or put more CPUs in the \
              interface's rps_cpus. One flow always stays on one CPU."
            .into(),
    }
}
