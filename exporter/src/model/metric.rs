use std::{collections::BTreeMap, time::Duration};

use super::{Histogram, Labels};

/// All metrics at one moment. Counters and histograms are cumulative.
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    families: BTreeMap<&'static str, Family>,
}

/// The series of one name.
#[derive(Clone, Debug)]
pub struct Family {
    /// The name as scraped; a counter's ends in `_total`.
    pub name: &'static str,
    pub help: &'static str,
    pub kind: MetricKind,
    pub series: Series,
    /// See [`Metrics::start_at_zero`].
    pub starts: BTreeMap<Labels, Start>,
}

/// When a series came to be.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// By the monotonic clock.
    pub time: u64,
    pub age: Duration,
    /// For how long it stays 0 to a scraper that has seen it so.
    pub zero_for: Duration,
}

/// Values by their labels.
pub type Series = BTreeMap<Labels, Value>;

/// The type of a family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

/// The value of one series.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Number(f64),
    Histogram(Histogram),
}

impl Metrics {
    /// Adds to a counter. Series that end up with the same labels are summed.
    pub fn counter(&mut self, name: &'static str, help: &'static str, labels: Labels, value: f64) {
        let series = self.series(name, help, MetricKind::Counter);
        if let Value::Number(total) = series.entry(labels).or_insert(Value::Number(0.0)) {
            *total += value;
        }
    }

    /// Sets a gauge.
    pub fn gauge(&mut self, name: &'static str, help: &'static str, labels: Labels, value: f64) {
        self.series(name, help, MetricKind::Gauge).insert(labels, Value::Number(value));
    }

    /// Adds to a histogram. Series that end up with the same labels are merged.
    pub fn histogram(&mut self, name: &'static str, help: &'static str, labels: Labels, value: Histogram) {
        let series = self.series(name, help, MetricKind::Histogram);
        match series.get_mut(&labels) {
            Some(Value::Histogram(total)) => total.merge(&value),
            _ => drop(series.insert(labels, Value::Histogram(value))),
        }
    }

    /// Adds to `pilotlight_lost_total`. Report zero too, so that `rate()` sees the first loss.
    pub fn lost(&mut self, source: &str, reason: &str, count: u64) {
        let help = "What was not delivered, in the unit that is documented for its source.";
        let labels = Labels::from([("source", source), ("reason", reason)]);
        self.counter("pilotlight_lost_total", help, labels, count as f64);
    }

    /// Asks that each scraper see a series of a counter as 0 at first, which lets `rate()` see the first
    /// increase. Its value here stays the true one.
    pub fn start_at_zero(&mut self, name: &str, labels: Labels, start: Start) {
        if let Some(family) = self.families.get_mut(name) {
            family.starts.insert(labels, start);
        }
    }

    /// Adds all of another set's series.
    pub fn absorb(&mut self, other: &Self) {
        for &Family { name, help, kind, ref series, ref starts } in other.families() {
            for (labels, value) in series {
                match (kind, value.clone()) {
                    (_, Value::Histogram(value)) => self.histogram(name, help, labels.clone(), value),
                    (MetricKind::Gauge, Value::Number(value)) => {
                        self.gauge(name, help, labels.clone(), value)
                    }
                    (_, Value::Number(value)) => self.counter(name, help, labels.clone(), value),
                }
            }
            starts.iter().for_each(|(labels, &start)| self.start_at_zero(name, labels.clone(), start));
        }
    }

    /// The families, to change their series.
    pub fn families_mut(&mut self) -> impl Iterator<Item = &mut Family> {
        self.families.values_mut()
    }

    /// The families, in order of name.
    pub fn families(&self) -> impl Iterator<Item = &Family> {
        self.families.values()
    }

    /// The family of that name, if it has any series.
    pub fn family(&self, name: &str) -> Option<&Family> {
        self.families.get(name)
    }

    fn series(&mut self, name: &'static str, help: &'static str, kind: MetricKind) -> &mut Series {
        let empty = Family { name, help, kind, series: Series::new(), starts: BTreeMap::new() };
        &mut self.families.entry(name).or_insert(empty).series
    }
}
