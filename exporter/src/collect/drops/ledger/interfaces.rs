//! The interfaces of every namespace: what each was offered, and what its NIC lost.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use super::nic::LinkTotals;
use crate::{
    collect::drops::{
        location::DropLocation,
        reading::{Link, LinkKind, NetworkReading},
    },
    model::{Labels, Metrics, SeriesTable, WindowPart},
};

pub const OFFERED: &str = "pilotlight_rx_offered_packets_total";

/// One interface, followed over time.
pub struct Interface {
    pub link: Link,
    pub is_uplink: bool,
    /// What the NIC lost between the last two readings, by reason.
    pub lost: Vec<(&'static str, u64)>,
    /// The packets offered between the last two readings; 0 at first sight.
    newly_offered: u64,
    totals: LinkTotals,
    labels: Arc<Labels>,
}

/// The interfaces at the last reading.
pub struct Interfaces {
    all: BTreeMap<DropLocation, Interface>,
    /// The packets offered to those that have a series, but for the uplinks, which always do.
    series: SeriesTable<Arc<Labels>, u64>,
}

impl Default for Interfaces {
    fn default() -> Self {
        Self { all: BTreeMap::new(), series: SeriesTable::new(0) }
    }
}

impl Interfaces {
    pub fn set_limit(&mut self, series: usize) {
        self.series.set_limit(series);
    }

    pub fn all(&self) -> impl Iterator<Item = (&DropLocation, &Interface)> {
        self.all.iter()
    }

    /// Follows a reading. `by_kernel` gives, by the name of a physical interface, the new buffers in its
    /// `dropped` that were the kernel's own.
    pub fn advance(&mut self, reading: &NetworkReading, by_kernel: impl Fn(&str) -> u64) {
        let mut before = std::mem::take(&mut self.all);
        for namespace in &reading.namespaces {
            for link in &namespace.links {
                let location = namespace.victim.location.at(&link.name);
                let is_uplink = location.is_on_host() && reading.uplinks.contains(&link.name);
                let (mut totals, labels) = match before.remove(&location) {
                    Some(known) if known.link.index == link.index => {
                        (known.totals, (known.is_uplink == is_uplink).then_some(known.labels))
                    }
                    _ => (LinkTotals::new(link), None),
                };
                let labels = labels.unwrap_or_else(|| {
                    Arc::new(location.label(Labels::from([("uplink", is_uplink.to_string())])))
                });
                let by_kernel = if link.kind == LinkKind::Physical { by_kernel(&link.name) } else { 0 };
                let offered = totals.offered;
                let lost = totals.advance(link, by_kernel);
                let (link, newly_offered) = (link.clone(), totals.offered - offered);
                self.all.insert(location, Interface { link, is_uplink, lost, newly_offered, totals, labels });
            }
        }
    }

    /// Brings the series up to the last reading. Interfaces that repeat or add little have none, unless
    /// they are among the `lossy` ones, whose losses need a denominator.
    pub fn update_series(&mut self, lossy: &HashSet<&DropLocation>, increases: &mut WindowPart) {
        let shown = self.all.iter().filter(|&(location, interface)| {
            interface.is_uplink || interface.is_worth_a_series(location) || lossy.contains(location)
        });
        let (uplinks, others): (Vec<_>, Vec<_>) = shown.map(|(_, one)| one).partition(|one| one.is_uplink);
        for uplink in uplinks {
            increases.add_increase(OFFERED, uplink.labels.clone(), uplink.newly_offered as f64);
        }
        let current: HashSet<&Labels> = others.iter().map(|interface| &*interface.labels).collect();
        self.series.retain(|labels, _| current.contains(&**labels));
        for Interface { labels, totals, newly_offered, .. } in others {
            if self.series.admits(labels) {
                *self.series.row(labels.clone(), |labels| labels, |_| 0) = totals.offered;
                increases.add_increase(OFFERED, labels.clone(), *newly_offered as f64);
            } else {
                let overflow = Arc::new(Labels::from([("overflow", "true"), ("uplink", "false")]));
                *self.series.overflow_row(overflow.clone(), |_| 0) += newly_offered;
                increases.add_increase(OFFERED, overflow, *newly_offered as f64);
            }
        }
    }

    /// Adds the offered packets.
    pub fn metrics(&self, out: &mut Metrics) {
        let uplinks = self.all.values().filter(|interface| interface.is_uplink);
        let uplinks = uplinks.map(|uplink| (&uplink.labels, &uplink.totals.offered));
        for (labels, &packets) in uplinks.chain(self.series.iter()) {
            let help = "Packets received, plus those lost before the driver counted them.";
            out.counter(OFFERED, help, Labels::clone(labels), packets as f64);
        }
    }
}

impl Interface {
    fn is_worth_a_series(&self, location: &DropLocation) -> bool {
        let link = &self.link;
        let is_a_pods_peer = link.peer_id.is_some() && link.kind == LinkKind::Direct;
        link.is_up && !is_a_pods_peer && (location.is_on_host() || link.name != "lo")
    }
}
