//! Packets were too large for the next interface.

use super::{Account, Cause, Inquest};
use crate::{
    explain::{case::Kind, words::list},
    model::{Evidence, Limit},
};

pub const CAUSE: Cause =
    Cause { name: "mtu_mismatch", holds: |inquest| inquest.case.key.kind == Kind::Mtu, tell };

fn tell(inquest: &Inquest) -> Account {
    let (interface, is_silent) = (inquest.case.interface(), inquest.case.reason() == "MTU_MISMATCH");
    let mut why = match is_silent {
        true => {
            "Its packets were larger than the next interface takes, and the sender is not told.".to_owned()
        }
        false => "Packets that may not be fragmented were too large for the next link.".to_owned(),
    };
    let mut evidence = Vec::new();
    if let Some(Limit::Mtu { mtu, others }) = inquest.case.limit() {
        let least = others.iter().filter(|(_, other)| other < mtu).min_by_key(|(_, other)| other);
        if let Some((name, least)) = least.filter(|_| is_silent) {
            why = format!(
                "Its MTU is {mtu}, but {name} takes only {least}, and drops larger packets without telling the sender."
            );
        }
        let all = [(interface, mtu)].into_iter().chain(others.iter().map(|(name, mtu)| (&**name, mtu)));
        let text = format!("The MTU is {}.", list(all.map(|(name, mtu)| format!("{mtu} on {name}"))));
        evidence
            .push(Evidence::new(text).with("mtu", *mtu).with("least_other_mtu", least.map(|&(_, mtu)| mtu)));
    }
    let fix = match is_silent {
        true => {
            "Give both ends the same MTU. Pods keep their old MTU after the network plugin's has changed, so restart them."
        }
        false => {
            "Lower the sender's MTU to that of the path, or let ICMP's \"fragmentation needed\" reach it."
        }
    };
    Account { why, evidence, fix: fix.into() }
}
