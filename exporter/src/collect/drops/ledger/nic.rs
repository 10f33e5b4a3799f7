//! What a NIC lost before the kernel saw it, by the rules of its driver.

use std::collections::BTreeMap;

use crate::collect::drops::{
    drivers::ANY_OTHER,
    reading::{Link, LinkKind},
};

/// Follows one interface's statistics.
#[derive(Debug)]
pub struct LinkTotals {
    /// Each term's value when it was last read.
    last: BTreeMap<&'static str, u64>,
    /// What the kernel has added to `dropped` since then, and whether the driver has started again from zero.
    by_kernel: u64,
    was_reset: bool,
    /// The link's `packets` at the last reading.
    packets: u64,
    /// For each rule, what has been subtracted that the link, which is read first, had not shown yet.
    early: Vec<u64>,
    /// Packets received, and those lost before they were counted.
    pub offered: u64,
}

/// The terms' values now; `None` if the driver's were not read.
fn values(link: &Link) -> Option<BTreeMap<&'static str, u64>> {
    let rx = link.rx;
    let mut values = link.driver.as_ref().map_or(Some(BTreeMap::new()), |own| own.statistics.clone())?;
    values.extend([("link.dropped", rx.dropped), ("link.unhandled", rx.unhandled)]);
    if link.kind == LinkKind::Physical {
        values.extend([("link.missed", rx.missed), ("link.fifo", rx.fifo)]);
        values.extend([("link.errors", rx.errors), ("link.damaged", rx.damaged)]);
    }
    Some(values)
}

impl LinkTotals {
    /// Starts from a reading. Losses count from here on.
    pub fn new(link: &Link) -> Self {
        let refused = if link.kind == LinkKind::Direct { link.rx.dropped } else { 0 };
        let (last, early, packets) = (BTreeMap::new(), Vec::new(), link.rx.packets);
        Self { last, by_kernel: 0, was_reset: false, packets, early, offered: packets + refused }
    }

    /// The packets lost since the last reading, by reason, with each reason that the driver counts.
    ///
    /// The kernel adds its own backlog drops and unknown protocols to the driver's `dropped`.
    /// `by_kernel` says how many buffers those were; they are in a later stage already.
    pub fn advance(&mut self, link: &Link, by_kernel: u64) -> Vec<(&'static str, u64)> {
        self.by_kernel += by_kernel;
        let received = link.rx.packets.checked_sub(std::mem::replace(&mut self.packets, link.rx.packets));
        self.was_reset |= received.is_none();
        self.offered += received.unwrap_or(link.rx.packets);
        let driver = link.driver.as_ref().map_or(&ANY_OTHER, |own| own.driver);
        let rules = if link.kind == LinkKind::Physical { driver.rules } else { &[] };
        let Some(now) = values(link) else { return rules.iter().map(|rule| (rule.reason, 0)).collect() };
        let is_in_dropped = |term: &str| self.last.get(term) <= now.get("link.dropped");
        let excluded: Vec<_> = rules
            .iter()
            .flat_map(|rule| rule.subtracted())
            .filter(|term| term.strip_suffix('?').is_some_and(|term| !is_in_dropped(term)))
            .collect();

        let mut grown = self.grown(now);
        let of = |grown: &BTreeMap<_, u64>, term: &str| grown.get(term).copied().unwrap_or(0);
        let explained = of(&grown, "link.missed").max(of(&grown, "link.fifo"));
        let unexplained = of(&grown, "link.errors").saturating_sub(explained).max(of(&grown, "link.damaged"));
        let by_kernel = std::mem::take(&mut self.by_kernel).saturating_sub(of(&grown, "link.unhandled"));
        grown.extend([("link.unexplained", unexplained), ("kernel", by_kernel)]);

        self.offered += if link.kind == LinkKind::Direct { of(&grown, "link.dropped") } else { 0 };
        self.early.resize(rules.len(), 0);
        let mut lost = Vec::new();
        for (rule, early) in rules.iter().zip(&mut self.early) {
            let added: u64 = rule.added().map(|term| of(&grown, term)).sum();
            let (mut of_link, mut later) = (0, 0);
            for term in rule.subtracted().filter(|term| !excluded.contains(term)) {
                *(if term.starts_with("link.") { &mut of_link } else { &mut later }) +=
                    of(&grown, term.trim_end_matches('?'));
            }
            let (added, subtracted) = (added.saturating_sub(of_link), later + *early);
            *early = subtracted.saturating_sub(added).min(later);
            let packets = added.saturating_sub(subtracted);
            self.offered += if rule.adds_to_offered { packets } else { 0 };
            lost.push((rule.reason, packets));
        }
        lost
    }

    /// What each term has gained. One that is read for the first time has gained nothing.
    fn grown(&mut self, now: BTreeMap<&'static str, u64>) -> BTreeMap<&'static str, u64> {
        let is_reset = std::mem::take(&mut self.was_reset);
        self.last.retain(|term, _| now.contains_key(term));
        let grown = |(term, value): (&'static str, u64)| {
            let last = self.last.entry(term).or_insert(value);
            let gain = match value.checked_sub(*last) {
                Some(gain) => gain,
                // The kernel's part of `dropped` outlasts a reset.
                None if is_reset && term != "link.dropped" => value,
                // Some drivers give 0 when their firmware does not answer.
                None if !is_reset && value == 0 => return (term, 0),
                // A queue has gone, or the counter has wrapped.
                None => 0,
            };
            *last = value;
            (term, gain)
        };
        now.into_iter().map(grown).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collect::drops::reading::LinkStatistics;

    fn link(kind: LinkKind, rx: LinkStatistics) -> Link {
        Link { kind, rx, ..Link::default() }
    }

    fn started(kind: LinkKind) -> LinkTotals {
        let mut totals = LinkTotals::new(&link(kind, LinkStatistics::default()));
        totals.advance(&link(kind, LinkStatistics::default()), 0);
        totals
    }

    /// Missed, FIFO, errors and dropped.
    fn lost(totals: &mut LinkTotals, link: &Link, by_kernel: u64) -> [u64; 4] {
        let lost = totals.advance(link, by_kernel);
        std::array::from_fn(|index| lost.get(index).map_or(0, |&(_, packets)| packets))
    }

    fn after(kind: LinkKind, now: LinkStatistics, by_kernel: u64) -> ([u64; 4], u64) {
        let mut totals = started(kind);
        (lost(&mut totals, &link(kind, LinkStatistics { packets: 1000, ..now }), by_kernel), totals.offered)
    }

    #[test]
    fn a_packet_in_several_of_a_drivers_counters_is_lost_once() {
        let none = LinkStatistics::default();
        let twice = LinkStatistics { missed: 30, fifo: 30, ..none };
        assert_eq!(after(LinkKind::Physical, twice, 0), ([30, 0, 0, 0], 1030));
        let summed = LinkStatistics { fifo: 30, damaged: 5, errors: 35, ..none };
        assert_eq!(after(LinkKind::Physical, summed, 0), ([0, 30, 5, 0], 1035));
        let apart = LinkStatistics { missed: 30, damaged: 5, errors: 5, ..none };
        assert_eq!(after(LinkKind::Physical, apart, 0), ([30, 0, 5, 0], 1035));
    }

    #[test]
    fn backlog_drops_are_not_blamed_on_the_nic() {
        let now = LinkStatistics { dropped: 100, ..LinkStatistics::default() };
        assert_eq!(after(LinkKind::Physical, now, 70), ([0, 0, 0, 30], 1030));
        assert_eq!(after(LinkKind::Direct, now, 100), ([0; 4], 1100));
        assert_eq!(after(LinkKind::Stacked, LinkStatistics { missed: 9, ..now }, 0), ([0; 4], 1000));
    }

    #[test]
    fn packets_for_a_bonds_inactive_slave_hide_no_drop() {
        let now = LinkStatistics { dropped: 30, unhandled: 70, ..LinkStatistics::default() };
        assert_eq!(after(LinkKind::Physical, now, 70), ([0, 0, 0, 30], 1030));
    }

    #[test]
    fn a_drop_that_is_traced_before_the_link_shows_it_is_not_counted_again() {
        let reading =
            |dropped| link(LinkKind::Physical, LinkStatistics { dropped, ..LinkStatistics::default() });
        let mut totals = started(LinkKind::Physical);
        assert_eq!(lost(&mut totals, &reading(90), 100), [0; 4]);
        assert_eq!(lost(&mut totals, &reading(100), 0), [0; 4]);
        assert_eq!(lost(&mut totals, &reading(107), 0), [0, 0, 0, 7]);
    }

    #[test]
    fn the_kernels_drops_that_outlast_a_reset_are_not_counted_anew() {
        let reading = |packets, dropped| {
            link(LinkKind::Physical, LinkStatistics { packets, dropped, ..LinkStatistics::default() })
        };
        let mut totals = started(LinkKind::Physical);
        assert_eq!(lost(&mut totals, &reading(9000, 5050), 5044), [0, 0, 0, 6]);
        assert_eq!(lost(&mut totals, &reading(0, 5044), 0), [0; 4]);
    }
}
