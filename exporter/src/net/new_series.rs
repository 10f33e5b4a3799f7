//! Showing a new series of a counter as 0 at first, which lets `rate()` see its first increase.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    mem,
    time::Instant,
};

use crate::model::{Metrics, Value};

/// What readers have seen of the series that [`Metrics::start_at_zero`] marks. It knows only the
/// series of the latest reading, so their limits bound it.
#[derive(Default)]
pub struct NewSeries {
    /// By a hash of name and labels, which is a small part of their size.
    seen: HashMap<u64, Seen>,
    hasher: RandomState,
}

#[derive(Clone, Copy)]
struct Seen {
    /// `None` once the true value has been shown, so that a longer `zero_for` cannot hide it again.
    zero_since: Option<Instant>,
    value: f64,
}

impl NewSeries {
    /// Sets to 0 the marked series that no reader has seen yet, or that one first saw a short time ago.
    pub fn hold_at_zero(&mut self, metrics: &mut Metrics, now: Instant) {
        let before = mem::take(&mut self.seen);
        for family in metrics.families_mut() {
            for (labels, zero_for) in mem::take(&mut family.zero_for) {
                let Some(Value::Number(value)) = family.series.get_mut(&labels) else { continue };
                let key = self.hasher.hash_one((family.name, &labels));
                // A counter that has fallen was removed and made again between two readings.
                let zero_since = match before.get(&key).filter(|seen| seen.value <= *value) {
                    Some(seen) => seen.zero_since.filter(|&since| now < since + zero_for),
                    None => Some(now),
                };
                self.seen.insert(key, Seen { zero_since, value: *value });
                if zero_since.is_some() {
                    *value = 0.0;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::Labels;

    /// What is shown of readings of `(second, true value, zero_for)`. Without a value there is no series.
    fn shown(readings: &[(u64, Option<f64>, u64)]) -> Vec<f64> {
        let (mut new_series, start) = (NewSeries::default(), Instant::now());
        let [loss, benign] = ["loss", "benign"].map(|class| Labels::from([("class", class)]));
        let mut read = |&(second, value, zero_for): &(u64, Option<f64>, u64)| {
            let mut metrics = Metrics::default();
            metrics.counter("drops_total", "", benign.clone(), 3.0);
            if let Some(value) = value {
                metrics.counter("drops_total", "", loss.clone(), value);
                metrics.start_at_zero("drops_total", loss.clone(), Duration::from_secs(zero_for));
            }
            new_series.hold_at_zero(&mut metrics, start + Duration::from_secs(second));
            assert_eq!(new_series.seen.len(), usize::from(value.is_some()));
            let series = &metrics.family("drops_total").unwrap().series;
            assert_eq!(series[&benign], Value::Number(3.0), "an unmarked series is left alone");
            series.get(&loss).and_then(|value| if let Value::Number(n) = value { Some(*n) } else { None })
        };
        readings.iter().filter_map(&mut read).collect()
    }

    #[test]
    fn a_new_series_is_zero_at_its_first_reading_and_for_the_time_asked() {
        assert_eq!(shown(&[(60, Some(5.0), 15), (74, Some(6.0), 15), (75, Some(7.0), 15)]), [0.0, 0.0, 7.0]);
        assert_eq!(shown(&[(60, Some(5.0), 0), (60, Some(5.0), 0)]), [0.0, 5.0]);
    }

    #[test]
    fn a_series_that_was_removed_starts_at_zero_again_even_if_no_reader_saw_it_go() {
        let (first, second) = ((0, Some(5.0), 0), (1, Some(5.0), 0));
        assert_eq!(shown(&[first, second, (2, None, 0), (3, Some(9.0), 0)]), [0.0, 5.0, 0.0]);
        assert_eq!(shown(&[first, second, (2, Some(1.0), 0), (3, Some(1.0), 0)]), [0.0, 5.0, 0.0, 1.0]);
    }

    #[test]
    fn a_longer_zero_for_does_not_make_a_counter_fall() {
        assert_eq!(shown(&[(0, Some(5.0), 1), (2, Some(5.0), 1), (3, Some(5.0), 60)]), [0.0, 5.0, 5.0]);
    }
}
