//! A probe's programs as the budget sees them.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use pilotlight_bpf::{
    Shared,
    probe::{Attachment, Timer},
};

use super::{
    receiving::ReceiveTally,
    slots::{Labeller, Slots},
    slow::SlowCalls,
    totals::{Lost, Totals},
};
use crate::{
    collect::budget::{Hook, Tally, Trap},
    model::Clock,
};

/// If one probe's calls in progress crowd the table, those older than this are given up.
const CROWDED_AGE: Duration = Duration::from_secs(10);
/// Sampling saves nothing more once one call in this many is timed.
const SPARSE_SAMPLE: u32 = 8;

/// The programs, with what turns their counts into estimates.
pub struct Timed {
    pub timer: Timer,
    /// While the programs time the wait for NET_RX and the time in it too.
    pub receiving: Option<ReceiveTally>,
    slots: Slots,
    calls: Tally,
    partial: Tally,
    clock: Arc<dyn Clock>,
}

impl Timed {
    /// Takes programs that have counted nothing yet.
    pub fn new(timer: Timer, labeller: Labeller, clock: Arc<dyn Clock>) -> Self {
        Self {
            timer,
            receiving: None,
            slots: Slots::new(labeller),
            calls: Tally::default(),
            partial: Tally::default(),
            clock,
        }
    }

    /// Gives up abandoned calls, and brings `totals` up to date.
    pub fn read(&mut self, scale: f64, slow: Option<&SlowCalls>, totals: &mut Totals, is_last: bool) {
        self.timer.sweep(CROWDED_AGE, is_last);
        self.slots.read(&mut self.timer, scale, self.clock.now(), totals);
        for (slot, exemplar) in slow.into_iter().flat_map(SlowCalls::take_exemplars) {
            if let Some(series) = self.slots.series(slot) {
                totals.add_exemplar(series, exemplar);
            }
        }
        let counters = self.timer.counters();
        let on_kprobes = matches!(self.timer.options().attachment, Attachment::Kprobe { .. });
        let lost = Lost {
            never_returned: if on_kprobes { 0 } else { counters.unfinished },
            return_missed: if on_kprobes { counters.unfinished } else { 0 },
            table_full: counters.table_full,
            recursion: self.timer.recursion_misses(),
            detached: counters.detached,
        };
        totals.set_partial(self.partial.read(counters.partial, scale).round() as u64);
        totals.set_counts(self.calls.read(counters.calls, scale).round() as u64, counters.in_progress, lost);
    }

    /// Moves to maps for `max_series`, once `totals` has all that is in the old ones.
    pub fn resize(
        &mut self,
        shared: &Shared,
        max_series: u32,
        scale: f64,
        totals: &mut Totals,
    ) -> Result<()> {
        self.timer.resize(shared, max_series, |old| {
            self.slots.read(old, scale, self.clock.now(), totals);
            self.slots.clear();
        })
    }
}

impl Hook for Timed {
    fn traps(&self) -> (Trap, u32) {
        let attachment = &self.timer.options().attachment;
        match attachment {
            Attachment::Span(_) if attachment.uses_uprobes() => (Trap::Uprobe, 1),
            Attachment::Span(_) if attachment.uses_kprobes() => (Trap::Kprobe, 1),
            Attachment::Span(_) => (Trap::Tracepoint, 1),
            Attachment::Fentry(_) => (Trap::Fentry, 2),
            // A kretprobe is a second kprobe at the entry, and a trampoline at the return.
            Attachment::Kprobe { .. } => (Trap::Kprobe, 3),
            Attachment::Softirq => (Trap::Tracepoint, 2 + u32::from(self.timer.times_receiving())),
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

    fn sample_one_in(&mut self, period: u32) -> bool {
        // A uprobe's cost is nearly all in its trap.
        let helps = self.traps().0 != Trap::Uprobe && self.timer.options().sample < SPARSE_SAMPLE;
        if helps {
            self.timer.sample_one_in(period);
        }
        helps
    }

    fn settle(&mut self, scale: f64) {
        self.slots.settle(&self.timer, scale, self.clock.now());
        self.calls.settle(self.timer.counters().calls, scale);
        self.partial.settle(self.timer.counters().partial, scale);
        self.receiving.iter_mut().for_each(|tally| tally.settle(&self.timer, scale));
    }
}
