//! Profiles that are still being filled.

use std::time::SystemTime;

use super::calls::TimedCalls;
use crate::model::{Measure, Profile, ProfileBuilder, ProfileKind, Sample, Stack};

/// One stack for the record.
pub struct Entry {
    pub kind: ProfileKind,
    /// When it was taken, by the monotonic clock.
    pub time: u64,
    pub sample: Sample,
    /// For a call that was timed, the CPU samples that fell within it.
    pub inside: Vec<Stack>,
    /// The nanoseconds between CPU samples.
    pub period: u64,
}

/// The stacks of one kind so far.
pub(super) struct Tally {
    pub kind: ProfileKind,
    period: u64,
    plain: ProfileBuilder,
    calls: TimedCalls,
}

impl Tally {
    pub fn new(kind: ProfileKind) -> Self {
        Self { kind, period: 1, plain: ProfileBuilder::default(), calls: TimedCalls::default() }
    }

    pub fn add(&mut self, entry: &Entry) {
        self.period = entry.period;
        match self.kind.measure {
            Measure::ElapsedTime => self.calls.add(&entry.sample, &entry.inside),
            Measure::Count | Measure::SampledTime => self.plain.add(entry.sample.clone()),
        }
    }

    /// About the memory that this takes, with a table's spare room.
    pub fn bytes(&self) -> usize {
        (self.plain.len() + 2 * self.calls.len()) * 2 * size_of::<Sample>()
    }

    pub fn finish(self, start: SystemTime, end: SystemTime) -> Profile {
        let (period, samples) = match self.kind.measure {
            Measure::Count => (1, self.plain.into_samples()),
            Measure::SampledTime => (self.period, self.plain.into_samples()),
            Measure::ElapsedTime => (1, self.calls.into_samples(self.period)),
        };
        Profile { kind: self.kind, start, end, period, samples }
    }
}
