//! What a probe has counted since it entered the config, whichever programs counted it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use serde::Serialize;

use super::slow::MAX_EXEMPLARS;
use crate::model::{Exemplar, Histogram, Labels, Latency, Metrics, SECOND, SeriesTable, WindowPart};

/// A series without a call for this long is removed, and another may take its place.
pub const EXPIRY: u64 = 15 * 60 * SECOND;
pub const CALLS: &str = "pilotlight_probe_calls_total";

/// Calls that are in no histogram, by reason.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Lost {
    pub never_returned: u64,
    pub return_missed: u64,
    pub table_full: u64,
    pub recursion: u64,
    pub detached: u64,
}

impl Lost {
    /// Each reason with its count.
    pub fn by_reason(&self) -> [(&'static str, u64); 5] {
        [
            ("never_returned", self.never_returned),
            ("return_missed", self.return_missed),
            ("table_full", self.table_full),
            ("recursion", self.recursion),
            ("detached", self.detached),
        ]
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.never_returned += other.never_returned;
        self.return_missed += other.return_missed;
        self.table_full += other.table_full;
        self.recursion += other.recursion;
        self.detached += other.detached;
    }
}

/// A probe's counts.
pub struct Totals {
    /// Calls, timed or not.
    pub calls: u64,
    pub in_progress: u64,
    pub lost: Lost,
    /// The calls in the histograms that are timed only up to a jump.
    pub partial: u64,
    /// All series together, those that have expired included.
    pub all: Histogram,
    /// Whether the budget has ever made these estimates.
    pub is_estimate: bool,
    series: SeriesTable<Labels, Series>,
    /// The latest slow calls, the newest last, each with the labels of its series.
    exemplars: VecDeque<(Labels, Exemplar)>,
    /// The calls, losses and partial calls of programs that are gone.
    carried: (u64, Lost, u64),
    /// `calls` and `all` as the last window closed.
    reported: (u64, Histogram),
}

#[derive(Default)]
struct Series {
    histogram: Histogram,
    longest: Duration,
    last_call: u64,
}

/// Which series some calls belong to.
#[derive(Clone, Debug, PartialEq)]
pub enum SeriesId {
    /// The only one of a probe that is not split.
    Whole,
    Split(Labels),
    Overflow,
}

fn overflow() -> Labels {
    Labels::from([("overflow", "true")])
}

impl Default for Totals {
    fn default() -> Self {
        Self {
            calls: 0,
            in_progress: 0,
            lost: Lost::default(),
            partial: 0,
            all: Histogram::default(),
            is_estimate: false,
            series: SeriesTable::new(0),
            exemplars: VecDeque::new(),
            carried: Default::default(),
            reported: Default::default(),
        }
    }
}

impl Totals {
    /// The histograms by their `by` labels, with their exemplars.
    pub fn histograms(&self) -> BTreeMap<Labels, Histogram> {
        let with_exemplars = |(labels, series): (&Labels, &Series)| {
            let own = self.exemplars.iter().filter(|(of, _)| of == labels);
            let exemplars = own.map(|(_, exemplar)| exemplar.clone()).collect();
            (labels.clone(), Histogram { exemplars, ..series.histogram.clone() })
        };
        self.series.iter().map(with_exemplars).collect()
    }

    /// The longest call of each series.
    pub fn longest(&self) -> BTreeMap<Labels, Duration> {
        self.series.iter().map(|(labels, series)| (labels.clone(), series.longest)).collect()
    }

    pub(super) fn set_max_series(&mut self, max_series: u32) {
        self.series.set_limit(max_series as usize);
    }

    /// Takes the counts of the programs that run now.
    pub(super) fn set_counts(&mut self, calls: u64, in_progress: u64, lost: Lost) {
        (self.calls, self.in_progress, self.lost) = (self.carried.0 + calls, in_progress, lost);
        self.lost.add(&self.carried.1);
    }

    pub(super) fn set_partial(&mut self, partial: u64) {
        self.partial = self.carried.2 + partial;
    }

    /// The share of the timed calls that are partial.
    pub fn partial_share(&self) -> f64 {
        (self.partial as f64 / self.all.count().max(1) as f64).min(1.0)
    }

    /// What to tell the user, if any call is partial.
    pub fn partial_warning(&self) -> Option<String> {
        let (calls, percent) = (self.partial, 100.0 * self.partial_share());
        let (noun, verb) = if calls == 1 { ("call", "is") } else { ("calls", "are") };
        (calls > 0).then(|| format!("{calls} {noun} ({percent:.1}%) {verb} timed only up to a jump out of the function, since the return was not seen"))
    }

    /// The programs are gone; the counts of the next add to theirs.
    pub(super) fn carry_over(&mut self) {
        (self.carried, self.in_progress) = ((self.calls, self.lost, self.partial), 0);
    }

    /// Adds calls that ended by `now`.
    pub(super) fn add(&mut self, id: &SeriesId, calls: &Histogram, longest: Duration, now: u64) {
        let new = |_: &Labels| Series::default();
        let series = match id {
            SeriesId::Whole => self.series.overflow_row(Labels::new(), new),
            SeriesId::Split(labels) => self.series.row(labels.clone(), |_| overflow(), new),
            SeriesId::Overflow => self.series.overflow_row(overflow(), new),
        };
        series.histogram.merge(calls);
        (series.longest, series.last_call) = (series.longest.max(longest), now);
        self.all.merge(calls);
    }

    pub(super) fn add_exemplar(&mut self, id: &SeriesId, exemplar: Exemplar) {
        let labels = match id {
            SeriesId::Whole => Labels::new(),
            SeriesId::Split(labels) if self.series.admits(labels) => labels.clone(),
            _ => overflow(),
        };
        if self.exemplars.len() == MAX_EXEMPLARS {
            self.exemplars.pop_front();
        }
        self.exemplars.push_back((labels, exemplar));
    }

    /// Removes the series that have fallen silent.
    pub(super) fn expire(&mut self, now: u64) {
        self.series.retain(|_, series| now <= series.last_call + EXPIRY);
    }

    pub(super) fn metrics(&self, probe: &str, is_in_files: bool, out: &mut Metrics) {
        if is_in_files {
            let help = "Calls in the histogram that are timed only up to a jump out of the function.";
            out.counter(
                "pilotlight_probe_partial_calls_total",
                help,
                Labels::from([("probe", probe)]),
                self.partial as f64,
            );
        }
        let help = "Calls of the probed function, timed or not.";
        out.counter(CALLS, help, Labels::from([("probe", probe)]), self.calls as f64);
        for (labels, histogram) in self.histograms() {
            let help = "The time from a function's entry to its return.";
            out.histogram("pilotlight_probe_duration_seconds", help, labels.with("probe", probe), histogram);
        }
    }

    /// Adds what was counted since the last call.
    pub(super) fn close_window(&mut self, probe: &str, part: &mut WindowPart) {
        let (calls, all) = std::mem::replace(&mut self.reported, (self.calls, self.all.clone()));
        part.add_latency(Latency::between(probe.into(), &all, &self.all));
        part.add_increase(CALLS, Labels::from([("probe", probe)]), self.calls.saturating_sub(calls) as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds calls of one second each.
    fn add(totals: &mut Totals, comm: &str, count: u64, minute: u64) {
        let calls = Histogram { buckets: [(0, count)].into(), sum: count as f64, exemplars: Vec::new() };
        let id = SeriesId::Split(Labels::from([("comm", comm)]));
        totals.add(&id, &calls, Duration::from_secs(1), minute * 60 * SECOND);
    }

    fn counts(totals: &Totals) -> Vec<String> {
        let show = |(labels, calls): (Labels, Histogram)| format!("{}={}", labels.get("comm"), calls.count());
        totals.histograms().into_iter().map(show).collect()
    }

    #[test]
    fn after_a_lower_limit_old_series_go_on_until_they_fall_silent_and_new_ones_fold() {
        let mut totals = Totals::default();
        totals.set_max_series(2);
        add(&mut totals, "a", 1, 0);
        add(&mut totals, "b", 2, 0);
        totals.set_max_series(1);
        add(&mut totals, "b", 4, 10);
        add(&mut totals, "c", 8, 10);
        assert_eq!(counts(&totals), ["a=1", "b=6", "=8"]);
        totals.expire(16 * 60 * SECOND);
        assert_eq!(counts(&totals), ["b=6", "=8"]);
        assert_eq!(totals.all.count(), 15);
    }

    #[test]
    fn a_window_holds_only_its_own_calls_even_if_the_programs_changed_in_it() {
        let mut totals = Totals::default();
        add(&mut totals, "a", 3, 0);
        totals.set_counts(3, 0, Lost::default());
        totals.close_window("f", &mut WindowPart::default());

        totals.set_counts(5, 0, Lost::default());
        totals.carry_over();
        totals.set_counts(4, 0, Lost::default());
        add(&mut totals, "a", 6, 0);
        let mut part = WindowPart::default();
        totals.close_window("f", &mut part);
        let (latencies, increases) = part.into_sums();
        assert_eq!(latencies, [Latency { probe: "f".into(), buckets: vec![(0, 6)] }]);
        let increases: Vec<_> = increases.iter().map(|one| (one.metric, one.amount)).collect();
        assert_eq!(increases, [("pilotlight_probe_calls_total", 6.0)]);
    }
}
