//! The NIC had no room for a packet.

use super::{Account, Cause, Inquest};
use crate::{
    explain::{case::Kind, words::number},
    model::{Evidence, Limit},
};

pub const CAUSE: Cause =
    Cause { name: "nic_ring_full", holds: |inquest| inquest.case.key.kind == Kind::NicRing, tell };

/// The NIC's own counter.
pub fn counter(inquest: &Inquest) -> Option<Evidence> {
    let Some(Limit::Nic { driver, counter, .. }) = inquest.case.limit() else { return None };
    let text =
        format!("The {driver} driver's counter \"{counter}\" rose by {}.", number(inquest.case.packets));
    Some(Evidence::new(text).with("driver", &**driver).with("counter", &**counter))
}

fn tell(inquest: &Inquest) -> Account {
    let (case, interface) = (inquest.case, inquest.case.interface());
    let ring = if let Some(Limit::Nic { ring, .. }) = case.limit() { *ring } else { None };
    let size = ring.map(|(size, most)| {
        Evidence::new(format!("Each receive ring has {size} entries, and can have {most}."))
            .with("ring", size)
            .with("most", most)
    });
    let larger = match ring {
        Some((size, most)) if size >= most => {
            "The ring is as large as it can be, so add queues with ethtool -L.".to_owned()
        }
        Some((_, most)) => format!("Enlarge the ring with ethtool -G {interface} rx {most}."),
        None => format!("Enlarge the ring with ethtool -G {interface} rx N."),
    };
    let why = match case.reason() {
        "NIC_FIFO" => {
            "The NIC's own buffer overflowed, since it could not hand packets to the host fast enough."
        }
        _ => "The NIC's receive ring was full, since the kernel did not empty it fast enough.",
    };
    Account {
        why: why.into(),
        evidence: counter(inquest).into_iter().chain(size).chain(case.receiving.evidence()).collect(),
        fix: format!("{larger} Keep other work off the CPUs that take its interrupts."),
    }
}
