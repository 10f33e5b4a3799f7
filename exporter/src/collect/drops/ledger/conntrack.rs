//! Tells conntrack's failures from a firewall's verdicts, which the tracepoint reports alike.

use std::{collections::HashMap, sync::Arc};

use super::{Entry, sites::Growth, unseen::spread};
use crate::{
    collect::drops::{
        classify::NETFILTER,
        reading::{Amount, ConntrackCounts, NetworkReading, Site},
    },
    model::{Labels, Metrics},
};

/// A packet that finds the table full has no entry, and one whose entry clashes with another's still has it.
pub const REASONS: [(&str, bool); 2] = [("CONNTRACK_FULL", true), ("CONNTRACK_INSERT_FAILED", false)];

/// Follows each namespace's table.
#[derive(Default)]
pub struct Conntrack {
    /// By inode.
    tables: HashMap<u64, Table>,
    limit: Option<u64>,
    has_begun: bool,
}

#[derive(Default)]
struct Table {
    /// `None` if it counts from the next reading.
    last: Option<ConntrackCounts>,
    /// For each of [`REASONS`], what the counters showed last time and the tracepoint, which is read first, had not.
    ahead: [u64; 2],
}

/// Whether conntrack may have dropped a site's packets. nftables reports its verdicts from a function of its own.
pub fn is_suspect(site: &Site) -> bool {
    site.reason == NETFILTER && !site.function.starts_with("nft_")
}

impl Conntrack {
    /// Conntrack's drops since the last reading. They are taken out of `growths`.
    pub fn advance(
        &mut self,
        reading: &NetworkReading,
        growths: &mut [Growth],
        has_gaps: bool,
    ) -> Vec<Entry> {
        let (mut before, mut entries) = (std::mem::take(&mut self.tables), Vec::new());
        let least_limit = self.limit.into_iter().chain(reading.conntrack_limit).min().unwrap_or(0);
        for namespace in &reading.namespaces {
            let is_from_zero = self.has_begun || reading.conntrack_limit.is_none();
            let new = || Table { last: is_from_zero.then(ConntrackCounts::default), ahead: [0; 2] };
            let mut table = before.remove(&namespace.victim.inode).unwrap_or_else(new);
            let failures = namespace
                .conntrack
                .zip(table.last)
                .map_or([0; 2], |(now, last)| failures(last, now, least_limit));
            table.last = namespace.conntrack.or(table.last);

            for (((reason, is_untracked), buffers), ahead) in
                REASONS.into_iter().zip(failures).zip(&mut table.ahead)
            {
                if buffers + *ahead == 0 {
                    continue;
                }
                let is_own = |site: &Site| {
                    is_suspect(site)
                        && (site.inode(), site.is_untracked) == (namespace.victim.inode, is_untracked)
                };
                let own: Vec<&Growth> = growths.iter().filter(|growth| is_own(&growth.site)).collect();
                let renamed =
                    |site: &Arc<Site>| Arc::new(Site { reason: reason.to_owned(), ..Site::clone(site) });
                let shares = spread(buffers, &own, renamed);
                let bare = shares.is_empty().then(|| Arc::new(Site::counted(reason, &namespace.victim)));
                entries.extend(
                    shares
                        .into_iter()
                        .chain(bare.map(|site| Entry { site, amount: Amount { packets: buffers, buffers } })),
                );

                let mut left = buffers + *ahead;
                for growth in growths.iter_mut().filter(|growth| is_own(&growth.site)) {
                    // The error of a flood's estimate must not pass for a rule's drops.
                    let mut rest = Entry::estimated(growth).amount;
                    if has_gaps && is_untracked {
                        rest = growth.seen;
                    }
                    let taken = left.min(rest.buffers);
                    growth.estimate =
                        ((rest.buffers - taken) as f64 * rest.packets_in_a_buffer()).round() as u64;
                    left -= taken;
                }
                *ahead = left.min(buffers);
            }
            self.tables.insert(namespace.victim.inode, table);
        }
        (self.limit, self.has_begun) = (reading.conntrack_limit, true);
        entries
    }

    /// Adds the gauges, if the kernel has conntrack. Each namespace has a table, and all have the same limit.
    pub fn metrics(&self, out: &mut Metrics) {
        let Some(limit) = self.limit else { return };
        out.gauge(
            "pilotlight_conntrack_limit",
            "The most entries of a conntrack table.",
            Labels::new(),
            limit as f64,
        );
        if let Some(entries) = self.tables.values().filter_map(|table| Some(table.last?.entries)).max() {
            let help = "The entries of the fullest network namespace's conntrack table.";
            out.gauge("pilotlight_conntrack_entries", help, Labels::new(), entries as f64);
        }
    }
}

/// The packets for each of [`REASONS`]. `drop` counts both, and those that a protocol's tracker refuses.
fn failures(last: ConntrackCounts, now: ConntrackCounts, limit: u64) -> [u64; 2] {
    // A count that has fallen is that of a new namespace with an old one's inode.
    let gain = |now: u32, last: u32| {
        u64::from(Some(now.wrapping_sub(last)).filter(|&gain| gain <= i32::MAX as u32).unwrap_or(now))
    };
    let dropped = gain(now.drop, last.drop);
    let clashed = gain(now.insert_failed, last.insert_failed).min(dropped);
    // Those are `invalid` too, as are many that go on to the rules.
    let refused =
        if now.entries.max(last.entries) * 2 >= limit { 0 } else { gain(now.invalid, last.invalid) };
    [(dropped - clashed).saturating_sub(refused), clashed]
}
