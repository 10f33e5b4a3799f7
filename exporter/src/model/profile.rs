use std::{
    mem::size_of,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustc_hash::FxHashMap;

use super::{Histogram, Labels, Stack};

/// What a profile's stacks stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ProfileKind {
    Cpu,
    Slow,
    Drops,
    Events,
}

impl ProfileKind {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Cpu, Self::Slow, Self::Drops, Self::Events];

    /// `name:sample type:sample unit:period type:period unit`, as Pyroscope and Grafana know it.
    pub fn type_id(self) -> &'static str {
        match self {
            Self::Cpu => "process_cpu:cpu:nanoseconds:cpu:nanoseconds",
            Self::Slow => "slow:delay:nanoseconds:slow:count",
            Self::Drops => "drops:packets:count:drops:count",
            Self::Events => "events:events:count:events:count",
        }
    }
}

/// One stack with one set of labels, and its totals.
#[derive(Clone, Debug)]
pub struct Sample {
    pub stack: Stack,
    pub labels: Arc<Labels>,
    /// CPU samples, slow calls, packets or events.
    pub count: u64,
    /// In the kind's sample unit: nanoseconds for CPU time and slow calls, else equal to `count`.
    pub value: u64,
}

/// The stacks of one kind over a stretch of time.
#[derive(Clone, Debug)]
pub struct Profile {
    pub kind: ProfileKind,
    pub start: SystemTime,
    pub end: SystemTime,
    /// Nanoseconds between CPU samples; 1 for the other kinds.
    pub period: u64,
    pub samples: Vec<Sample>,
}

impl Profile {
    /// The time covered.
    pub fn duration(&self) -> Duration {
        self.end.duration_since(self.start).unwrap_or_default()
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

    /// Whether nothing was added.
    pub fn is_empty(&self) -> bool {
        self.totals.is_empty()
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

/// The calls of one probe in one window, for its heat map.
#[derive(Clone, Debug, PartialEq)]
pub struct Latency {
    pub probe: Arc<str>,
    /// `(p, n)`: `n` calls took more than 2^(p-1) seconds and at most 2^p. Sorted, and without zeros.
    pub buckets: Vec<(i8, u64)>,
}

impl Latency {
    /// What a probe's cumulative histogram gained between two readings.
    pub fn between(probe: Arc<str>, before: &Histogram, after: &Histogram) -> Self {
        let mut latency = Self { probe, buckets: Vec::new() };
        for (index, count) in &after.buckets {
            let power = (index + Histogram::PER_DOUBLING - 1).div_euclid(Histogram::PER_DOUBLING);
            latency.add(power.min(8) as i8, count.saturating_sub(*before.buckets.get(index).unwrap_or(&0)));
        }
        latency
    }

    /// Adds calls to the bucket that ends at 2^`power` seconds.
    pub fn add(&mut self, power: i8, count: u64) {
        match self.buckets.binary_search_by_key(&power, |bucket| bucket.0) {
            Ok(index) => self.buckets[index].1 += count,
            Err(index) if count > 0 => self.buckets.insert(index, (power, count)),
            Err(_) => {}
        }
    }
}

/// Everything aggregated over one stretch of time.
#[derive(Clone, Debug)]
pub struct Window {
    pub start: SystemTime,
    pub end: SystemTime,
    /// At most one of each kind, and none without samples.
    pub profiles: Vec<Profile>,
    pub latencies: Vec<Latency>,
}

impl Window {
    /// The profile of one kind, if it has samples.
    pub fn profile(&self, kind: ProfileKind) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.kind == kind)
    }

    /// The memory that the window takes, without the stacks and labels that windows share.
    pub fn bytes(&self) -> usize {
        let samples =
            self.profiles.iter().map(|profile| size_of::<Profile>() + size_of_val(&*profile.samples));
        let buckets =
            self.latencies.iter().map(|latency| size_of::<Latency>() + size_of_val(&*latency.buckets));
        size_of::<Self>() + samples.sum::<usize>() + buckets.sum::<usize>()
    }
}
