//! What the pipeline has delivered, cut short and lost.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{
    model::{Labels, Metrics},
    unwind::Truncation,
};

/// Why something was not delivered. The docs give the units.
#[derive(Clone, Copy)]
pub(super) enum Loss {
    SampleQueueFull,
    StackQueueFull,
    StackSourceGone,
    ProcessRecords,
    FileUnreadable,
    FileTooLarge,
    PerfMapTooLarge,
    FunctionUnnamed,
}

const LOSSES: [(Loss, &str, &str); 8] = [
    (Loss::SampleQueueFull, "cpu", "queue_full"),
    (Loss::StackQueueFull, "stacks", "queue_full"),
    (Loss::StackSourceGone, "stacks", "source_gone"),
    (Loss::ProcessRecords, "processes", "ring_full"),
    (Loss::FileUnreadable, "symbols", "unreadable"),
    (Loss::FileTooLarge, "symbols", "memory_limit"),
    (Loss::PerfMapTooLarge, "symbols", "perf_map_limit"),
    (Loss::FunctionUnnamed, "symbols", "runtime_frame"),
];

#[derive(Default)]
pub(super) struct Counts {
    lost: [AtomicU64; LOSSES.len()],
    truncated: [AtomicU64; Truncation::ALL.len()],
    complete_samples: AtomicU64,
    truncated_samples: AtomicU64,
}

impl Counts {
    pub fn lose(&self, loss: Loss, count: u64) {
        self.lost[loss as usize].fetch_add(count, Relaxed);
    }

    /// Counts a stack that was recorded.
    pub fn record(&self, is_sample: bool, truncation: Option<Truncation>) {
        truncation.map(|reason| self.truncated[reason as usize].fetch_add(1, Relaxed));
        if is_sample {
            truncation.map_or(&self.complete_samples, |_| &self.truncated_samples).fetch_add(1, Relaxed);
        }
    }

    pub fn samples(&self) -> (u64, u64) {
        (self.complete_samples.load(Relaxed), self.truncated_samples.load(Relaxed))
    }

    pub fn metrics(&self, out: &mut Metrics) {
        for (loss, source, reason) in LOSSES {
            out.lost(source, reason, self.lost[loss as usize].load(Relaxed));
        }
        for (reason, name) in Truncation::ALL {
            let help = "Stacks of any kind that did not reach their thread's root.";
            let count = self.truncated[reason as usize].load(Relaxed) as f64;
            out.counter("pilotlight_truncated_stacks_total", help, Labels::from([("reason", name)]), count);
        }
    }
}
