use std::{collections::BTreeMap, ops::RangeInclusive, time::SystemTime};

use super::Labels;

/// Durations in seconds, in the buckets of a Prometheus native histogram of schema 3: bucket `i`
/// holds values above 2^((i-1)/8), up to and including 2^(i/8).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// Counts by bucket index, none of them zero. [`Self::ZERO_BUCKET`] holds all that is no longer
    /// than its bound, and [`Self::INFINITE_BUCKET`] what is too long for any other.
    pub buckets: BTreeMap<i32, u64>,
    /// The exact sum, in seconds.
    pub sum: f64,
    /// Recent slow calls, the newest last.
    pub exemplars: Vec<Exemplar>,
}

/// One observation, with labels that lead to its stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Exemplar {
    pub labels: Labels,
    pub seconds: f64,
    pub time: SystemTime,
}

impl Histogram {
    /// The Prometheus schema, and OTLP scale.
    pub const SCHEMA: i32 = 3;
    /// Buckets to a doubling.
    pub const PER_DOUBLING: i32 = 1 << Self::SCHEMA;
    /// The lowest bucket: up to 2^-24 s, about 60 ns. It is the native histogram's zero bucket.
    pub const ZERO_BUCKET: i32 = -24 * Self::PER_DOUBLING;
    /// The bucket whose upper bound is infinite, at the index that Prometheus gives it.
    pub const INFINITE_BUCKET: i32 = 1024 * Self::PER_DOUBLING + 1;
    /// The classic bounds are these powers of two.
    pub const CLASSIC_POWERS: RangeInclusive<i32> = -22..=4;

    /// The inclusive upper bound of a bucket, in seconds.
    pub fn upper_bound(index: i32) -> f64 {
        (f64::from(index) / f64::from(Self::PER_DOUBLING)).exp2()
    }

    /// Adds `count` observations to a bucket. The sum is the caller's to keep.
    pub fn add(&mut self, index: i32, count: u64) {
        if count > 0 {
            *self.buckets.entry(index.max(Self::ZERO_BUCKET)).or_default() += count;
        }
    }

    /// Adds all of another histogram's observations.
    pub fn merge(&mut self, other: &Self) {
        other.buckets.iter().for_each(|(&index, &count)| self.add(index, count));
        self.sum += other.sum;
    }

    /// The number of observations.
    pub fn count(&self) -> u64 {
        self.buckets.values().sum()
    }

    /// Each finite classic bound with its cumulative count.
    pub fn classic(&self) -> impl Iterator<Item = (f64, u64)> {
        Self::CLASSIC_POWERS.map(|power| {
            let index = power * Self::PER_DOUBLING;
            (Self::upper_bound(index), self.buckets.range(..=index).map(|(_, count)| count).sum())
        })
    }

    /// The `quantile` (0 to 1), interpolated within its bucket; `None` with no observations.
    pub fn quantile(&self, quantile: f64) -> Option<f64> {
        let mut rank = quantile * self.count() as f64;
        for (&index, &count) in &self.buckets {
            if rank <= count as f64 {
                let share = rank / count as f64;
                return Some(((f64::from(index - 1) + share) / f64::from(Self::PER_DOUBLING)).exp2());
            }
            rank -= count as f64;
        }
        None
    }
}
