//! The series of one entry.

use std::cell::Cell;

use crate::model::{Labels, Metrics, SECOND, SeriesTable, WindowPart};

/// When series are scarce, one that has not changed for this long is removed.
pub const IDLE: u64 = 600 * SECOND;
pub const METRIC: &str = "pilotlight_events_total";

/// What an entry has counted, by `event` and the labels of `by`.
pub struct Totals {
    series: SeriesTable<Labels, Series>,
    max_series: usize,
}

#[derive(Default)]
struct Series {
    /// An estimate once the budget has stepped in.
    count: f64,
    /// What windows have of it.
    reported: Cell<f64>,
    changed: u64,
}

impl Totals {
    pub(super) fn new(max_series: usize) -> Self {
        Self { series: SeriesTable::new(max_series), max_series }
    }

    /// Each series with its count.
    pub fn counts(&self) -> impl Iterator<Item = (&Labels, f64)> {
        self.series.iter().map(|(labels, series)| (labels, series.count.round()))
    }

    pub(super) fn set_max_series(&mut self, max_series: usize) {
        self.max_series = max_series;
        self.series.set_limit(max_series);
    }

    pub(super) fn add(&mut self, labels: Labels, count: f64, now: u64) {
        let series = self.series.row(labels, |_| Labels::from([("overflow", "true")]), |_| Series::default());
        (series.count, series.changed) = (series.count + count, now);
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.series.len() >= self.max_series - self.max_series / 4
    }

    /// Removes the idle series, but those that hold what the kernel had no row for.
    pub(super) fn expire(&mut self, now: u64) {
        self.series
            .retain(|labels, series| now <= series.changed + IDLE || !labels.get("overflow").is_empty());
    }

    pub(super) fn metrics(&self, name: &str, out: &mut Metrics) {
        for (labels, count) in self.counts() {
            out.counter(METRIC, "Kernel events.", labels.clone().with("name", name), count);
        }
    }

    /// Adds what was counted since the last call.
    pub(super) fn close_window(&mut self, name: &str, part: &mut WindowPart) {
        for (labels, series) in self.series.iter() {
            let increase = series.count.round() - series.reported.replace(series.count.round());
            if increase > 0.0 {
                part.add_increase(METRIC, labels.clone().with("name", name), increase);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(totals: &mut Totals, comm: &str, count: f64, minute: u64) {
        totals.add(Labels::from([("comm", comm)]), count, minute * 60 * SECOND);
    }

    fn close_window(totals: &mut Totals) -> Vec<String> {
        let mut part = WindowPart::default();
        totals.close_window("opens", &mut part);
        let (_, increases) = part.into_sums();
        assert!(increases.iter().all(|one| one.metric == METRIC && one.labels.get("name") == "opens"));
        increases.iter().map(|one| format!("{}={}", one.labels.get("comm"), one.amount)).collect()
    }

    #[test]
    fn windows_hold_each_event_once_while_series_fold_expire_and_get_a_new_limit() {
        let mut totals = Totals::new(1);
        add(&mut totals, "a", 2.0, 0);
        add(&mut totals, "b", 3.0, 0);
        assert_eq!(close_window(&mut totals), ["a=2", "=3"]);
        assert_eq!(close_window(&mut totals), [""; 0]);

        totals.set_max_series(2);
        add(&mut totals, "b", 4.0, 5);
        totals.expire(11 * 60 * SECOND);
        add(&mut totals, "c", 5.0, 11);
        add(&mut totals, "a", 6.0, 11);
        assert_eq!(close_window(&mut totals), ["b=4", "c=5", "=6"]);
        assert_eq!(totals.counts().map(|(_, count)| count).collect::<Vec<_>>(), [4.0, 5.0, 9.0]);
    }
}
