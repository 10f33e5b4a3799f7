//! Reads the ethtool statistics of the host's NICs.

use std::{
    collections::{BTreeMap, HashMap},
    os::fd::AsFd,
    time::Instant,
};

use anyhow::{Context, Result};
use pilotlight_bpf::ethtool::Ethtool;

use super::{
    failures::{Failure, Failures},
    netlink::Netlink,
    pace::Pace,
};
use crate::{
    collect::drops::{
        drivers::{Driver, DriverCounts},
        reading::{Link, LinkKind},
    },
    model::text::printable,
};

/// A device that fails this often in a row has only its link statistics from then on.
const MAX_FAILURES: u32 = 10;

/// What is known of each NIC, by its index.
#[derive(Default)]
pub struct Nics {
    known: HashMap<u32, Nic>,
    pace: Pace,
}

#[derive(Default)]
struct Nic {
    /// `None` if it has no table.
    driver: Option<&'static Driver>,
    /// For each of its statistics, the term that stands for it.
    terms: Vec<Option<&'static str>>,
    /// The readings that have failed in a row.
    failures: u32,
}

impl Nics {
    /// Adds to each NIC what its driver says.
    pub fn complete(&mut self, links: &mut [Link], socket: &Netlink, now: u64, failures: &mut Failures) {
        let (is_due, began) = (self.pace.allows(now), Instant::now());
        let mut before = std::mem::take(&mut self.known);
        for link in links.iter_mut().filter(|link| link.kind == LinkKind::Physical) {
            let ethtool = Ethtool { socket: socket.as_fd(), interface: &link.name };
            let named = || Driver::named(&printable(&ethtool.driver().ok()?.0));
            let mut nic =
                before.remove(&link.index).unwrap_or_else(|| Nic { driver: named(), ..Nic::default() });
            link.driver = nic.driver.filter(|_| nic.failures < MAX_FAILURES).map(|driver| {
                let statistics = match driver.terms().next() {
                    None => Some(BTreeMap::new()),
                    // A device that is down may be asleep, and some drivers then give zeros.
                    Some(_) if !is_due || !link.has_carrier => None,
                    Some(_) => {
                        let read = nic.read(driver, &ethtool).context(link.name.clone());
                        nic.failures = if read.is_ok() { 0 } else { nic.failures + 1 };
                        failures.check(Failure::Drivers, read)
                    }
                };
                DriverCounts { driver, statistics }
            });
            self.known.insert(link.index, nic);
        }
        self.pace.charge(now, began.elapsed());
    }
}

impl Nic {
    fn read(&mut self, driver: &Driver, ethtool: &Ethtool) -> Result<BTreeMap<&'static str, u64>> {
        let (_, count) = ethtool.driver()?;
        if count as usize != self.terms.len() {
            self.terms = ethtool.names(count)?.iter().map(|name| driver.term_for(&printable(name))).collect();
        }
        Ok(sums(self.terms.iter().copied().zip(ethtool.values(count)?)))
    }
}

/// The sum of the statistics for which each term stands.
pub fn sums(values: impl Iterator<Item = (Option<&'static str>, u64)>) -> BTreeMap<&'static str, u64> {
    let mut sums = BTreeMap::<_, u64>::new();
    for (term, value) in values.filter_map(|(term, value)| Some((term?, value))) {
        sums.entry(term).and_modify(|sum| *sum = sum.wrapping_add(value)).or_insert(value);
    }
    sums
}
