//! Gives the kernel's numbered series their labels, merges those that turn out equal, and frees
//! those that have fallen silent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use pilotlight_bpf::probe::{OVERFLOW_SERIES, SeriesKey, Timer};

use super::{Reading, arguments::Format};
use crate::{
    collect::budget::HistogramTally,
    config::probes::Key,
    host::workloads::Workloads,
    model::{Exemplar, Histogram, Labels, text::printable},
};

/// A series without a call for this long gives its place to another.
const EXPIRY: Duration = Duration::from_secs(15 * 60);
/// No program still writes to a series this long after its last key left.
const QUIET: Duration = Duration::from_secs(1);

/// Turns a key into labels.
#[derive(Clone)]
pub struct Labeller {
    pub keys: Vec<Key>,
    /// One for each argument among the keys.
    pub formats: Vec<Format>,
    pub workloads: Arc<Workloads>,
}

impl Labeller {
    fn labels(&self, values: &SeriesKey) -> Labels {
        let (mut labels, mut formats) = (Labels::new(), self.formats.iter().enumerate());
        for key in &self.keys {
            let value = match key {
                Key::Cpu => values.cpu.to_string(),
                Key::Comm => printable(&values.comm),
                Key::Pod if values.cgroup == 0 => continue,
                Key::Pod => {
                    let place = self.workloads.of_cgroup(values.cgroup);
                    labels.set("namespace", &place.namespace);
                    place.pod.clone()
                }
                Key::Argument(_) => {
                    let shown =
                        formats.next().and_then(|(index, format)| Some(format.show(values.argument(index)?)));
                    shown.unwrap_or_default()
                }
            };
            labels.set(&key.label(), value);
        }
        labels
    }
}

struct Series {
    labels: Labels,
    tally: HistogramTally,
    /// What the series that were merged into this one had counted.
    absorbed: Histogram,
    absorbed_longest: Duration,
    /// The kernel's sum when last seen, and when that last changed.
    activity: (u64, Instant),
    /// Since when no key leads here.
    retired: Option<Instant>,
}

impl Series {
    fn new(labels: Labels, now: Instant) -> Self {
        Self {
            labels,
            tally: HistogramTally::default(),
            absorbed: Histogram::default(),
            absorbed_longest: Duration::ZERO,
            activity: (0, now),
            retired: None,
        }
    }

    fn longest(&self, timer: &Timer, number: u32) -> Duration {
        Duration::from_nanos(timer.histogram(number).longest).max(self.absorbed_longest)
    }

    fn read(&self, timer: &Timer, number: u32, scale: f64) -> Histogram {
        let mut histogram = self.tally.read(&timer.histogram(number), scale);
        histogram.merge(&self.absorbed);
        histogram
    }
}

/// The series of one probe.
pub struct SeriesTable {
    labeller: Labeller,
    series: BTreeMap<u32, Series>,
    /// What the series that expired had counted.
    expired: Histogram,
}

impl SeriesTable {
    /// A table with the one series that every probe has.
    pub fn new(labeller: Labeller) -> Self {
        let labels = Labels::new().with("overflow", if labeller.keys.is_empty() { "" } else { "true" });
        let series = [(OVERFLOW_SERIES, Series::new(labels, Instant::now()))].into();
        Self { labeller, series, expired: Histogram::default() }
    }

    /// Adds each series to `reading`, with those of `exemplars` that have its number.
    pub fn read(&self, timer: &Timer, scale: f64, exemplars: &[(u32, Exemplar)], reading: &mut Reading) {
        reading.total.merge(&self.expired);
        for (&number, series) in &self.series {
            let histogram = series.read(timer, number, scale);
            if histogram.buckets.is_empty() && !self.labeller.keys.is_empty() {
                continue;
            }
            reading.total.merge(&histogram);
            let longest = reading.longest.entry(series.labels.clone()).or_default();
            *longest = series.longest(timer, number).max(*longest);
            let merged = reading.series.entry(series.labels.clone()).or_default();
            merged.merge(&histogram);
            merged
                .exemplars
                .extend(exemplars.iter().filter(|(own, _)| *own == number).map(|(_, one)| one.clone()));
        }
    }

    /// Ends a period of estimates.
    pub fn settle(&mut self, timer: &Timer, scale: f64) {
        self.series
            .iter_mut()
            .for_each(|(&number, series)| series.tally.settle(&timer.histogram(number), scale));
    }

    /// Takes in the series that the kernel has begun, and gives back those that are over.
    pub fn refresh(&mut self, timer: &mut Timer, scale: f64, now: Instant) {
        let Some(max_keys) = timer.options().split.as_ref().map(|split| split.max_keys() as usize) else {
            return;
        };
        self.free_retired(timer, scale, now);
        self.retire_silent(timer, now);
        let keys = timer.series_keys();
        let (crowded, mut kept) = (keys.len() > max_keys * 3 / 4, BTreeSet::new());
        for (key, number) in keys {
            let labels = self.labeller.labels(&key);
            match self.series.get(&number) {
                None => self.begin(timer, &key, number, labels, now),
                // A key whose pod has got a name, or lost it, starts afresh.
                Some(series) if series.retired.is_some() || series.labels != labels => timer.forget_key(&key),
                Some(_) if crowded && !kept.insert(number) => timer.forget_key(&key),
                Some(_) => {}
            }
        }
    }

    fn with_labels(&self, labels: &Labels) -> Option<u32> {
        let mut current = self.series.iter().filter(|(_, series)| series.retired.is_none());
        current.find(|(_, series)| series.labels == *labels).map(|(&number, _)| number)
    }

    fn begin(&mut self, timer: &Timer, key: &SeriesKey, number: u32, labels: Labels, now: Instant) {
        let is_duplicate =
            self.with_labels(&labels).is_some_and(|twin| timer.redirect_key(key, twin).is_ok());
        self.series
            .insert(number, Series { retired: is_duplicate.then_some(now), ..Series::new(labels, now) });
    }

    fn retire_silent(&mut self, timer: &Timer, now: Instant) {
        for (&number, series) in self.series.range_mut(OVERFLOW_SERIES + 1..) {
            let sum = timer.histogram(number).nanoseconds;
            if sum != series.activity.0 {
                series.activity = (sum, now);
            } else if now.saturating_duration_since(series.activity.1) > EXPIRY {
                series.retired.get_or_insert(now);
            }
        }
    }

    fn free_retired(&mut self, timer: &mut Timer, scale: f64, now: Instant) {
        let is_over = |series: &Series| {
            series.retired.is_some_and(|since| now.saturating_duration_since(since) > QUIET)
        };
        let over: Vec<u32> =
            self.series.iter().filter(|(_, series)| is_over(series)).map(|(&number, _)| number).collect();
        for number in over {
            let Some(series) = self.series.remove(&number) else { continue };
            let histogram = series.read(timer, number, scale);
            if let Some(heir) = self.with_labels(&series.labels).and_then(|twin| self.series.get_mut(&twin)) {
                heir.absorbed.merge(&histogram);
                heir.absorbed_longest = heir.absorbed_longest.max(series.longest(timer, number));
            } else {
                self.expired.merge(&histogram);
            }
            if let Err(error) = timer.free_series(number) {
                tracing::debug!("cannot reuse a series: {error:#}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use pilotlight_bpf::{
        Shared,
        probe::{Attachment, Options, Split},
    };

    use super::*;

    const NET_RX: u32 = 3;

    /// Times the receipt of a packet, and detaches again.
    fn receive_a_packet(timer: &mut Timer) {
        timer.attach().unwrap();
        let (socket, before) = (UdpSocket::bind("127.0.0.1:0").unwrap(), timer.histogram(1).nanoseconds);
        let deadline = Instant::now() + Duration::from_secs(60);
        while timer.histogram(1).nanoseconds == before {
            assert!(Instant::now() < deadline, "no call reached the series");
            socket.send_to(b"x", socket.local_addr().unwrap()).unwrap();
            socket.recv(&mut [0]).unwrap();
        }
        timer.detach();
    }

    #[test]
    fn a_silent_series_expires_and_its_place_is_used_again() {
        let shared = Shared::load(None).expect("root");
        let split = Some(Split { comm: true, max_series: 1, ..Split::default() });
        let options =
            Options { attachment: Attachment::Softirq, softirq: Some(NET_RX), sample: 1, slow: None, split };
        let mut timer = Timer::load(&shared, options).unwrap();
        let mut table = SeriesTable::new(Labeller {
            keys: vec![Key::Comm],
            formats: Vec::new(),
            workloads: Workloads::discover(&crate::host::Host::own()).into(),
        });
        let start = Instant::now();
        let mut read_at = |timer: &mut Timer, minute: u64| {
            let mut reading = Reading::default();
            table.refresh(timer, 1.0, start + Duration::from_secs(minute * 60));
            table.read(timer, 1.0, &[], &mut reading);
            (reading.series.contains_key(&Labels::new()), reading.total.count())
        };

        receive_a_packet(&mut timer);
        let (_, count) = read_at(&mut timer, 0);
        let later = [1, 14, 17, 18].map(|minute| read_at(&mut timer, minute));
        assert_eq!(later, [(true, count), (true, count), (true, count), (false, count)]);
        receive_a_packet(&mut timer);
        assert!(matches!(read_at(&mut timer, 19), (true, more) if more > count));
    }
}
