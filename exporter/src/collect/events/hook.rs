//! An entry's programs as the budget sees them, and the rows that they count in.

use anyhow::Result;
use pilotlight_bpf::events::{Counter, Key};
use rustc_hash::FxHashMap;

use super::{
    naming::Naming,
    totals::{IDLE, Totals},
};
use crate::{
    collect::budget::{Hook, Tally, Trap},
    model::{Labels, SECOND},
};

/// A new container's cgroup may be seen a little before its pod's name.
const NAMING_TIME: u64 = 10 * SECOND;

/// The programs, with what turns their counts into estimates.
pub struct Counting {
    pub counter: Counter,
    naming: Naming,
    rows: FxHashMap<Key, Row>,
    /// The rows that the kernel has for split counts.
    max_rows: usize,
}

#[derive(Default)]
struct Row {
    raw: u64,
    tally: Tally,
    /// What the entry's totals have of it.
    taken: f64,
    labels: Labels,
    first_read: Option<u64>,
    changed: u64,
}

impl Counting {
    pub fn new(counter: Counter, naming: Naming, max_rows: usize) -> Self {
        Self { counter, naming, rows: FxHashMap::default(), max_rows }
    }

    /// Adds to `totals` what the rows have gained. Returns the events that the kernel has withheld.
    pub fn read(&mut self, scale: f64, now: u64, totals: &mut Totals) -> u64 {
        self.fetch();
        for (key, row) in &mut self.rows {
            if now < *row.first_read.get_or_insert(now) + NAMING_TIME && row.labels.get("pod").is_empty() {
                row.labels = self.naming.labels(key);
            }
            let estimate = row.tally.read(row.raw, scale);
            if estimate > row.taken {
                totals.add(row.labels.clone(), estimate - row.taken, now);
                (row.taken, row.changed) = (estimate, now);
            }
        }
        self.naming.code.release();
        let is_crowded = self.rows.len() * 4 >= self.max_rows * 3 || totals.is_crowded();
        if is_crowded && !self.naming.by.is_empty() {
            let idle = self.rows.extract_if(|key, row| !key.parts.is_empty() && now > row.changed + IDLE);
            idle.for_each(|(key, _)| self.counter.forget(&key));
            totals.expire(now);
        }
        self.counter.skipped()
    }

    fn fetch(&mut self) {
        for (key, raw) in self.counter.counts() {
            self.rows.entry(key).or_default().raw = raw;
        }
    }
}

impl Hook for Counting {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.counter.calls_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.counter.attach().inspect_err(|_| self.counter.detach())
    }

    fn detach(&mut self) {
        self.counter.detach();
    }

    fn settle(&mut self, scale: f64) {
        self.fetch();
        self.rows.values_mut().for_each(|row| row.tally.settle(row.raw, scale));
    }
}
