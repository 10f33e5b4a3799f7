//! What a NIC lost before the kernel saw it, from counters that overlap.

use crate::collect::drops::reading::{LinkKind, LinkStatistics};

/// The reasons of the `nic` stage, in the order of [`LinkTotals::advance`].
pub const REASONS: [&str; 4] = ["NIC_MISSED", "NIC_FIFO", "NIC_ERRORS", "NIC_DROPPED"];

/// Follows one interface's statistics.
#[derive(Debug)]
pub struct LinkTotals {
    last: LinkStatistics,
    /// Drops of the kernel's own that `dropped` had not shown yet at the last reading.
    early: u64,
    /// Packets received, and those lost before they were counted.
    pub offered: u64,
}

impl LinkTotals {
    /// Starts from a reading. Losses count from here on.
    pub fn new(kind: LinkKind, first: LinkStatistics) -> Self {
        let refused = if kind == LinkKind::Direct { first.dropped } else { 0 };
        Self { last: first, early: 0, offered: first.packets + refused }
    }

    /// The packets lost for each of [`REASONS`] since the last reading.
    ///
    /// The kernel adds its own backlog drops and unknown protocols to the driver's `dropped`.
    /// `by_kernel` says how many those were; they are in a later stage already.
    pub fn advance(&mut self, kind: LinkKind, now: LinkStatistics, by_kernel: u64) -> [u64; 4] {
        let last = std::mem::replace(&mut self.last, now);
        // A driver that is reset starts again from zero.
        let grown = |of: fn(&LinkStatistics) -> u64| {
            of(&now).saturating_sub(if now.packets < last.packets { 0 } else { of(&last) })
        };
        let (missed, fifo, dropped) = (grown(|s| s.missed), grown(|s| s.fifo), grown(|s| s.dropped));
        let lost = match kind {
            // Some drivers count a missed packet as a FIFO error as well, and either among all errors.
            LinkKind::Physical => [
                missed,
                fifo.saturating_sub(missed),
                grown(|s| s.errors).saturating_sub(missed.max(fifo)).max(grown(|s| s.damaged)),
                dropped.saturating_sub(by_kernel + self.early),
            ],
            LinkKind::Direct | LinkKind::Stacked => [0; 4],
        };
        self.early = (by_kernel + self.early).saturating_sub(dropped).min(by_kernel);
        let refused = if kind == LinkKind::Direct { dropped } else { 0 };
        self.offered += grown(|s| s.packets) + refused + lost.iter().sum::<u64>();
        lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(kind: LinkKind, now: LinkStatistics, by_kernel: u64) -> ([u64; 4], u64) {
        let mut totals = LinkTotals::new(kind, LinkStatistics::default());
        (totals.advance(kind, LinkStatistics { packets: 1000, ..now }, by_kernel), totals.offered)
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
    fn a_drop_that_is_traced_before_the_link_shows_it_is_not_counted_again() {
        let reading = |dropped| LinkStatistics { dropped, ..LinkStatistics::default() };
        let mut totals = LinkTotals::new(LinkKind::Physical, reading(0));
        assert_eq!(totals.advance(LinkKind::Physical, reading(90), 100), [0; 4]);
        assert_eq!(totals.advance(LinkKind::Physical, reading(100), 0), [0; 4]);
        assert_eq!(totals.advance(LinkKind::Physical, reading(107), 0), [0, 0, 0, 7]);
    }
}
