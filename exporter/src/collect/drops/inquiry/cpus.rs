//! How much of each CPU went into receiving packets.

use std::collections::BTreeMap;

use crate::{
    collect::drops::reading::SoftnetCounts,
    host::Host,
    model::{CpuLoad, SECOND},
};

/// Each CPU's counts at the last reading.
#[derive(Default)]
pub struct Cpus {
    time: u64,
    last: BTreeMap<usize, Counts>,
}

struct Counts {
    receiving: f64,
    packets: u32,
    idle: Option<u64>,
}

impl Cpus {
    /// Follows a reading. If they are wanted, returns the loads since the last; none if receiving is not timed.
    pub fn advance(
        &mut self,
        host: &Host,
        now: u64,
        receiving: &[f64],
        softnet: &[SoftnetCounts],
        is_wanted: bool,
    ) -> Vec<CpuLoad> {
        let idle = if is_wanted { host.scheduler_counts().idle } else { BTreeMap::new() };
        let counts = |row: &SoftnetCounts| {
            let (receiving, idle) = (*receiving.get(row.cpu)?, idle.get(&row.cpu).copied());
            Some((row.cpu, Counts { receiving, packets: row.processed, idle }))
        };
        let before = std::mem::replace(&mut self.last, softnet.iter().filter_map(counts).collect());
        let elapsed = now - std::mem::replace(&mut self.time, now);
        let load = |(cpu, now): (&usize, &Counts)| {
            let then = before.get(cpu).filter(|_| is_wanted && elapsed > 0)?;
            let idle =
                now.idle.zip(then.idle).map(|(now, then)| now.saturating_sub(then) as f64 / elapsed as f64);
            Some(CpuLoad {
                cpu: *cpu as u32,
                elapsed,
                receiving: ((now.receiving - then.receiving) * SECOND as f64) as u64,
                packets: now.packets.wrapping_sub(then.packets).into(),
                idle: idle.map(|share| (share.min(1.0) * 100.0).round() / 100.0),
            })
        };
        self.last.iter().filter_map(load).collect()
    }
}
