//! What is kept of one stretch of time.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{CountedTable, Histogram, Labels, Observation, Profile, ProfileKind};

/// Everything aggregated over one stretch of time.
#[derive(Clone, Debug)]
pub struct Window {
    pub start: SystemTime,
    pub end: SystemTime,
    /// At most one of each kind, and none without samples.
    pub profiles: Vec<Profile>,
    pub latencies: Vec<Latency>,
    /// At most one for each series, and none of zero.
    pub increases: Vec<Increase>,
    /// The readings of the drops that showed a loss or followed one, the oldest first.
    pub observations: Vec<Observation>,
}

impl Window {
    /// A stretch of time in which nothing was measured.
    pub fn empty(start: SystemTime, end: SystemTime) -> Self {
        let (profiles, latencies, increases, observations) = Default::default();
        Self { start, end, profiles, latencies, increases, observations }
    }

    /// The profile of one kind, if it has samples.
    pub fn profile(&self, kind: ProfileKind) -> Option<&Profile> {
        self.profiles.iter().find(|profile| profile.kind == kind)
    }

    /// The time covered.
    pub fn length(&self) -> Duration {
        self.end.duration_since(self.start).unwrap_or_default()
    }

    /// The memory that the window takes, without the stacks and labels that windows share.
    pub fn bytes(&self) -> usize {
        let samples =
            self.profiles.iter().map(|profile| size_of::<Profile>() + size_of_val(&*profile.samples));
        let buckets =
            self.latencies.iter().map(|latency| size_of::<Latency>() + size_of_val(&*latency.buckets));
        let observations = self.observations.iter().map(Observation::bytes);
        size_of::<Self>()
            + size_of_val(&*self.increases)
            + samples.chain(buckets).chain(observations).sum::<usize>()
    }
}

/// What one series of a counter gained in a window.
#[derive(Clone, Debug, PartialEq)]
pub struct Increase {
    /// The counter's name, as it is scraped.
    pub metric: &'static str,
    pub labels: Arc<Labels>,
    pub amount: f64,
}

/// What collectors measured since they were last asked, apart from stacks.
#[derive(Clone, Debug, Default)]
pub struct WindowPart {
    latencies: Vec<Latency>,
    increases: BTreeMap<(&'static str, Arc<Labels>), f64>,
    /// They become samples once the window's stacks are in.
    pub counted: CountedTable,
    pub observations: Vec<Observation>,
}

impl WindowPart {
    /// Adds to a series of a counter.
    pub fn add_increase(&mut self, metric: &'static str, labels: impl Into<Arc<Labels>>, amount: f64) {
        if amount > 0.0 {
            *self.increases.entry((metric, labels.into())).or_default() += amount;
        }
    }

    /// Adds calls of a probe.
    pub fn add_latency(&mut self, latency: Latency) {
        match self.latencies.iter_mut().find(|own| own.probe == latency.probe) {
            Some(own) => latency.buckets.iter().for_each(|&(power, count)| own.add(power, count)),
            None if latency.buckets.is_empty() => {}
            None => self.latencies.push(latency),
        }
    }

    /// Adds the newest observation.
    pub fn observe(&mut self, observation: Observation) {
        self.observations.push(observation);
        Observation::bound(&mut self.observations);
    }

    /// Adds all of another part.
    pub fn absorb(&mut self, mut other: Self) {
        other.observations.drain(..).for_each(|observation| self.observe(observation));
        other.counted.iter().for_each(|counted| self.counted.add(counted.clone()));
        let (latencies, increases) = other.into_sums();
        self.add_all(&latencies, &increases);
    }

    /// Adds the latencies and increases of a window.
    pub fn add_all(&mut self, latencies: &[Latency], increases: &[Increase]) {
        latencies.iter().for_each(|latency| self.add_latency(latency.clone()));
        increases.iter().for_each(|one| self.add_increase(one.metric, one.labels.clone(), one.amount));
    }

    /// The sums, with the increases in order of metric and labels.
    pub fn into_sums(self) -> (Vec<Latency>, Vec<Increase>) {
        let increase = |((metric, labels), amount)| Increase { metric, labels, amount };
        (self.latencies, self.increases.into_iter().map(increase).collect())
    }
}

/// The calls of one probe in one window, for its heat map.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
