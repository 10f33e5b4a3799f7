use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustc_hash::FxHashMap;

use super::{Frame, Labels, Stack};

/// What a profile's stacks stand for. The collector that takes them declares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProfileKind {
    /// The profile is served at `/debug/pprof/ROUTE`.
    pub route: &'static str,
    /// `name:sample type:sample unit:period type:period unit`, as Pyroscope and Grafana know it.
    pub type_id: &'static str,
    /// What a sample's `count` counts, in the plural.
    pub counted: &'static str,
    pub measure: Measure,
}

/// What a sample's `value` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Measure {
    /// The same as its count.
    Count,
    /// Nanoseconds, estimated as the count times the profile's period.
    SampledTime,
    /// Nanoseconds that were measured.
    ElapsedTime,
}

/// One stack with one set of labels, and its totals.
#[derive(Clone, Debug)]
pub struct Sample {
    pub stack: Stack,
    pub labels: Arc<Labels>,
    /// How many of what the kind counts.
    pub count: u64,
    /// See [`Measure`].
    pub value: u64,
}

impl Sample {
    /// The name that a flame graph puts at its root; `None` if its stack has a heading instead.
    pub fn process(&self) -> Option<&str> {
        let has_heading = self.stack.frames().last().is_some_and(|root| root.module.path == Frame::HEADING);
        (!has_heading).then(|| self.labels.get("comm"))
    }
}

/// The stacks of one kind over a stretch of time.
#[derive(Clone, Debug)]
pub struct Profile {
    pub kind: ProfileKind,
    pub start: SystemTime,
    pub end: SystemTime,
    /// For [`Measure::SampledTime`], the nanoseconds between samples; else 1.
    pub period: u64,
    pub samples: Vec<Sample>,
}

impl Profile {
    /// What a sample weighs in a list or a flame graph: its nanoseconds if those were measured, else its count.
    pub fn weight_of(&self, sample: &Sample) -> u64 {
        if self.kind.measure == Measure::ElapsedTime { sample.value } else { sample.count }
    }

    /// The time covered.
    pub fn duration(&self) -> Duration {
        self.duration_from(self.start)
    }

    /// The time from `start` to its end.
    pub fn duration_from(&self, start: SystemTime) -> Duration {
        self.end.duration_since(start).unwrap_or_default()
    }
}

/// Sums samples that have the same stack and labels.
#[derive(Debug, Default)]
pub struct ProfileBuilder {
    totals: FxHashMap<(Stack, Arc<Labels>), (u64, u64)>,
}

impl ProfileBuilder {
    /// Adds one sample.
    pub fn add(&mut self, sample: Sample) {
        let totals = self.totals.entry((sample.stack, sample.labels)).or_default();
        *totals = (totals.0 + sample.count, totals.1 + sample.value);
    }

    /// The number of distinct samples so far.
    pub fn len(&self) -> usize {
        self.totals.len()
    }

    /// The distinct samples, in no particular order.
    pub fn into_samples(self) -> Vec<Sample> {
        let totals = self.totals.into_iter();
        totals.map(|((stack, labels), (count, value))| Sample { stack, labels, count, value }).collect()
    }
}

impl FromIterator<Sample> for ProfileBuilder {
    fn from_iter<I: IntoIterator<Item = Sample>>(samples: I) -> Self {
        let mut builder = Self::default();
        samples.into_iter().for_each(|sample| builder.add(sample));
        builder
    }
}
