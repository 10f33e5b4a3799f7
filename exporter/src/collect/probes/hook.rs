//! A probe's programs as the budget sees them.

use std::time::{Duration, Instant};

use anyhow::Result;
use pilotlight_bpf::probe::{Attachment, Timer};

use super::{
    Lost, Reading,
    series::{Labeller, SeriesTable},
};
use crate::{
    collect::budget::{Hook, Tally, Trap},
    model::Exemplar,
};

/// If one probe's calls in progress crowd the table, those older than this are given up.
const CROWDED_AGE: Duration = Duration::from_secs(10);
/// Thinning saves nothing more once one call in this many is timed.
const SPARSE_SAMPLE: u32 = 8;

/// The programs, with what turns their counts into estimates.
pub struct Timed {
    pub timer: Timer,
    series: SeriesTable,
    calls: Tally,
}

impl Timed {
    /// Takes programs that have counted nothing yet.
    pub fn new(timer: Timer, labeller: Labeller) -> Self {
        Self { timer, series: SeriesTable::new(labeller), calls: Tally::default() }
    }

    /// The `mechanism` label.
    pub fn mechanism(&self) -> &'static str {
        match self.timer.options().attachment {
            Attachment::Fentry(_) => "fentry",
            Attachment::Kprobe { .. } => "kprobe",
            Attachment::Softirq => "tracepoint",
            Attachment::Uprobe => "uprobe",
        }
    }

    /// Gives up abandoned calls, and keeps the series current.
    pub fn tidy(&mut self, scale: f64, now: Instant) {
        self.timer.sweep(CROWDED_AGE);
        self.series.refresh(&mut self.timer, scale, now);
    }

    /// Adds the counts so far to `reading`.
    pub fn read(&mut self, scale: f64, exemplars: &[(u32, Exemplar)], reading: &mut Reading) {
        self.tidy(scale, Instant::now());
        self.series.read(&self.timer, scale, exemplars, reading);
        let counters = self.timer.counters();
        let on_kprobes = matches!(self.timer.options().attachment, Attachment::Kprobe { .. });
        reading.calls += self.calls.read(counters.calls, scale).round() as u64;
        reading.in_progress = counters.in_progress;
        reading.lost.add(&Lost {
            never_returned: if on_kprobes { 0 } else { counters.unfinished },
            return_missed: if on_kprobes { counters.unfinished } else { 0 },
            table_full: counters.table_full,
            recursion: self.timer.recursion_misses(),
            detached: counters.detached,
        });
    }
}

impl Hook for Timed {
    fn traps(&self) -> (Trap, u32) {
        match self.timer.options().attachment {
            Attachment::Fentry(_) => (Trap::Fentry, 2),
            // A kretprobe is a second kprobe at the entry, and a trampoline at the return.
            Attachment::Kprobe { .. } => (Trap::Kprobe, 3),
            Attachment::Softirq => (Trap::Tracepoint, 2),
            Attachment::Uprobe => (Trap::Uprobe, 1),
        }
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.timer.traps_by_cpu()
    }

    fn entries(&self) -> Option<u64> {
        Some(self.timer.counters().entries)
    }

    fn attach(&mut self) -> Result<()> {
        self.timer.attach()
    }

    fn detach(&mut self) {
        self.timer.detach();
    }

    fn thin(&mut self, factor: u32) -> bool {
        // A uprobe's cost is nearly all in its trap.
        let helps = self.traps().0 != Trap::Uprobe && self.timer.options().sample < SPARSE_SAMPLE;
        if helps {
            self.timer.thin(factor);
        }
        helps
    }

    fn settle(&mut self, scale: f64) {
        self.series.refresh(&mut self.timer, scale, Instant::now());
        self.series.settle(&self.timer, scale);
        self.calls.settle(self.timer.counters().calls, scale);
    }
}
