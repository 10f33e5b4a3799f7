//! Profiles that are still being filled.

use std::{ops::Range, time::SystemTime};

use super::calls::TimedCalls;
use crate::model::{Measure, Profile, ProfileBuilder, ProfileKind, Sample, Stack};

/// One stack for the record.
pub struct Entry {
    pub kind: ProfileKind,
    /// When it was taken, by the monotonic clock.
    pub time: u64,
    pub sample: Sample,
    pub extent: Extent,
    /// The nanoseconds between CPU samples.
    pub period: u64,
}

/// What an entry covers.
pub enum Extent {
    Moment,
    /// A call that was timed, with the CPU samples that fell within it.
    Call(Vec<Stack>),
    /// The nanoseconds before its time, over which its value is spread. With `counts_once`, all entries
    /// with its stack and labels together count for no more than the time that has passed.
    Wait {
        length: u64,
        counts_once: bool,
    },
}

impl Entry {
    /// When what it covers began.
    pub(super) fn start(&self) -> u64 {
        match self.extent {
            Extent::Wait { length, .. } => self.time.saturating_sub(length),
            _ => self.time,
        }
    }

    /// What of it falls within `span`. A wait is counted where it ends.
    fn within(&self, span: &Range<u64>) -> Option<Sample> {
        let Extent::Wait { length, .. } = self.extent else {
            return span.contains(&self.time).then(|| self.sample.clone());
        };
        let value_until = |time: u64| {
            let passed = time.saturating_sub(self.start()).min(length);
            (u128::from(self.sample.value) * u128::from(passed) / u128::from(length.max(1))) as u64
        };
        let value = value_until(span.end) - value_until(span.start);
        let count = if span.contains(&self.time) { self.sample.count } else { 0 };
        (value > 0).then(|| Sample { count, value, ..self.sample.clone() })
    }
}

/// The stacks of one kind so far.
pub(super) struct Tally {
    pub kind: ProfileKind,
    period: u64,
    plain: ProfileBuilder,
    once: ProfileBuilder,
    calls: TimedCalls,
}

impl Tally {
    pub fn new(kind: ProfileKind) -> Self {
        Self {
            kind,
            period: 1,
            plain: Default::default(),
            once: Default::default(),
            calls: Default::default(),
        }
    }

    /// Adds what of an entry falls within `span`.
    pub fn add(&mut self, entry: &Entry, span: &Range<u64>) {
        let Some(sample) = entry.within(span) else { return };
        self.period = entry.period;
        match &entry.extent {
            Extent::Call(inside) => self.calls.add(&sample, inside),
            Extent::Wait { counts_once: true, .. } => self.once.add(sample),
            _ => self.plain.add(sample),
        }
    }

    /// About the memory that this takes, with a table's spare room.
    pub fn bytes(&self) -> usize {
        (self.plain.len() + self.once.len() + 2 * self.calls.len()) * 2 * size_of::<Sample>()
    }

    pub fn finish(self, start: SystemTime, end: SystemTime) -> Profile {
        let passed = end.duration_since(start).unwrap_or_default().as_nanos() as u64;
        let mut samples = self.plain.into_samples();
        samples.extend(self.calls.into_samples(self.period));
        samples.extend(
            self.once.into_samples().into_iter().map(|one| Sample { value: one.value.min(passed), ..one }),
        );
        samples.shrink_to_fit();
        let period = if self.kind.measure == Measure::SampledTime { self.period } else { 1 };
        Profile { kind: self.kind, start, end, period, samples }
    }
}
