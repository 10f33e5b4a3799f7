//! Kernel counts, scaled up for the time that their hook was detached.

use std::collections::BTreeMap;

use pilotlight_bpf::probe::histogram::{BUCKETS, Counts, FIRST_INDEX};

use crate::model::Histogram;

const _: () = assert!(FIRST_INDEX == Histogram::ZERO_BUCKET);

/// The estimate of one counter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    settled_raw: u64,
    total: f64,
}

impl Tally {
    /// The estimate, given the kernel's count and the scale from [`super::Budgeted::with`].
    pub fn read(&self, raw: u64, scale: f64) -> f64 {
        self.total + raw.saturating_sub(self.settled_raw) as f64 * scale
    }

    /// Fixes the estimate so far; later counts get a scale of their own.
    pub fn settle(&mut self, raw: u64, scale: f64) {
        *self = Self { settled_raw: raw, total: self.read(raw, scale) };
    }
}

/// A [`Tally`] for each CPU's count of nanoseconds.
#[derive(Clone, Debug, Default)]
pub struct TimeTally(Vec<Tally>);

impl TimeTally {
    /// Each CPU's estimate in seconds, given the kernel's counts and the scale from [`super::Budgeted::with`].
    pub fn read(&self, raw: &[u64], scale: f64) -> Vec<f64> {
        let tally = |cpu: usize| self.0.get(cpu).copied().unwrap_or_default();
        raw.iter().enumerate().map(|(cpu, &raw)| tally(cpu).read(raw, scale) / 1e9).collect()
    }

    /// Fixes the estimates so far; later counts get a scale of their own.
    pub fn settle(&mut self, raw: &[u64], scale: f64) {
        self.0.resize(raw.len(), Tally::default());
        self.0.iter_mut().zip(raw).for_each(|(tally, &raw)| tally.settle(raw, scale));
    }
}

/// A [`Tally`] for each bucket of a histogram that is counted in the kernel.
#[derive(Clone, Debug, Default)]
pub struct HistogramTally {
    /// Empty until the budget steps in.
    buckets: BTreeMap<usize, Tally>,
    nanoseconds: Tally,
}

impl HistogramTally {
    /// The estimate, given the kernel's counts and the scale from [`super::Budgeted::with`].
    pub fn read(&self, raw: &Counts, scale: f64) -> Histogram {
        let sum = self.nanoseconds.read(raw.nanoseconds, scale) / 1e9;
        let mut histogram = Histogram { sum, ..Histogram::default() };
        for (bucket, count) in raw.used_buckets() {
            let estimate = self.buckets.get(&bucket).copied().unwrap_or_default().read(count, scale);
            let is_last = bucket == BUCKETS - 1;
            let index = if is_last { Histogram::INFINITE_BUCKET } else { FIRST_INDEX + bucket as i32 };
            histogram.add(index, estimate.round() as u64);
        }
        histogram
    }

    /// Fixes the estimate so far; later counts get a scale of their own.
    pub fn settle(&mut self, raw: &Counts, scale: f64) {
        self.nanoseconds.settle(raw.nanoseconds, scale);
        for (bucket, count) in raw.used_buckets() {
            self.buckets.entry(bucket).or_default().settle(count, scale);
        }
    }
}
