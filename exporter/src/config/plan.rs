//! The one place where `limits.memory` and `limits.series` are divided.

use super::Config;

/// The kernel's symbols, the collectors' tables, the reader process, and room to answer queries.
const FIXED_BYTES: usize = 15 << 20;
/// With less than this for the caches and the history, stacks would have no names and no past.
const LEAST_FLEXIBLE_BYTES: usize = 8 << 20;
/// What an HTTP connection takes, and what one takes whose buffers have grown.
pub const CONNECTION_BYTES: usize = 16 << 10;
const HEAVY_CONNECTION_BYTES: usize = 128 << 10;

/// Each part's share of the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    memory: usize,
    /// What neither the caches nor the history may use.
    set_aside: usize,
    /// The most for the probes' BPF maps, in bytes.
    pub probe_maps: usize,
    /// The most for the CPU sampler's rings, in bytes.
    pub sample_rings: usize,
    /// The most for a table of threads, such as those whose waits are timed, in bytes.
    pub thread_table: usize,
    /// The most for the answers that one class of HTTP clients has yet to read, in bytes.
    pub unsent_answers: usize,
    /// The most for one answer, in bytes.
    pub largest_answer: usize,
    /// The most for the stacks of stored windows while they are thinned, in bytes.
    pub thinning: usize,
    /// The most for the requests in progress, in bytes.
    pub request_bodies: usize,
    /// The most HTTP connections, and the most of them with grown buffers, unless they wait for their answers.
    pub connections: usize,
    pub heavy_connections: usize,
    /// The most for finding a probe's function in one file, in bytes.
    pub probe_planning: usize,
    /// The scraped series of all probes together.
    pub probe_series: usize,
    /// The series of each entry of `events`.
    pub event_series: usize,
    /// The containers and units whose delays have series, three each.
    pub delayed_workloads: usize,
    /// The series of dropped packets, which have a limit of their own.
    pub drop_series: usize,
    /// The series of sockets that lose packets.
    pub socket_series: usize,
    /// The interfaces, uplinks aside, whose offered packets have a series.
    pub interface_series: usize,
    /// The distinct sets of labels on stacks.
    pub label_sets: usize,
    /// No one metric has more series than this.
    pub series_of_a_metric: usize,
}

/// How the memory that the code and the BPF maps leave is divided, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shares {
    pub mappings: usize,
    pub unwind_rules: usize,
    /// For stacks that are out of their ring and not yet unwound.
    pub raw_queue: usize,
    /// For stacks that are unwound and not yet named.
    pub queue: usize,
    /// For symbols, line tables and perf maps.
    pub symbols: usize,
    /// The history also gets what the symbols do not use.
    pub history: usize,
}

impl Plan {
    /// Divides a config's limits.
    pub fn of(config: &Config) -> Self {
        let (memory, series) = (config.limits.memory.0 as usize, config.limits.series.0 as usize);
        let drop_series = config.drops.max_series.0 as usize;
        let (probe_planning, has_uprobes) =
            (memory / 8, config.probes.iter().any(|own| own.binary.is_some()));
        Self {
            memory,
            set_aside: FIXED_BYTES + if has_uprobes { probe_planning } else { 0 },
            probe_maps: memory / 8 * 3,
            sample_rings: memory / 8,
            thread_table: memory / 32,
            unsent_answers: memory / 16,
            largest_answer: memory / 4,
            thinning: memory / 16,
            request_bodies: memory / 8,
            connections: memory / 8 / CONNECTION_BYTES,
            heavy_connections: memory / 16 / HEAVY_CONNECTION_BYTES,
            probe_planning,
            probe_series: series * 3 / 4,
            event_series: series / 5 / super::events::effective(config).len().max(1),
            delayed_workloads: series / 20,
            drop_series,
            socket_series: drop_series / 2,
            interface_series: 1000,
            label_sets: series,
            series_of_a_metric: series + drop_series,
        }
    }

    /// `limits.memory`; or if that is too small to keep, the least that can be kept.
    pub fn limit(&self, taken: usize) -> usize {
        self.memory.max(self.set_aside + taken + LEAST_FLEXIBLE_BYTES)
    }

    /// Divides what is left once the resident code and the BPF maps, which cannot shrink, have `taken` theirs.
    pub fn shares(&self, taken: usize) -> Shares {
        let flexible = self.limit(taken) - self.set_aside - taken;
        let (small, symbols) = (flexible / 16, flexible / 16 * 7);
        // A process whose mappings were dropped takes about a millisecond to read again.
        let mappings = 2 * small;
        let history = flexible - mappings - 3 * small - symbols;
        Shares { mappings, unwind_rules: small, raw_queue: small, queue: small, symbols, history }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::value::Size;

    #[test]
    fn the_shares_add_up_to_the_limit_whatever_the_probes_take() {
        for mebibytes in [64, 100, 176, 1024] {
            let mut config = Config::default();
            config.limits.memory = Size(mebibytes << 20);
            let plan = Plan::of(&config);
            for taken in [0, 16 << 20, plan.probe_maps + (16 << 20)] {
                let Shares { mappings, unwind_rules, raw_queue, queue, symbols, history } =
                    plan.shares(taken);
                let sum =
                    FIXED_BYTES + taken + mappings + unwind_rules + raw_queue + queue + symbols + history;
                assert_eq!(sum as u64, mebibytes << 20, "{mebibytes} MiB, {taken} bytes taken");
            }
        }
    }

    #[test]
    fn looking_up_a_function_has_room_while_the_history_is_full() {
        let plan = Plan::of(&Config::parse("", b"probes: [{function: main, binary: /bin/sh}]").unwrap());
        let Shares { mappings, unwind_rules, raw_queue, queue, symbols, history } = plan.shares(0);
        let shared = mappings + unwind_rules + raw_queue + queue + symbols + history;
        assert_eq!(FIXED_BYTES + shared + plan.probe_planning, plan.memory);
    }

    #[test]
    fn the_smallest_limit_still_leaves_a_history() {
        let mut config = Config::default();
        config.limits.memory = Size(16 << 20);
        assert!(Plan::of(&config).shares(8 << 20).history >= 2 << 20);
    }
}
