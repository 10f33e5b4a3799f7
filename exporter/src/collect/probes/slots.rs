//! The kernel counts each series of a probe in a numbered slot. This gives the slots their labels,
//! leads keys with equal labels to one slot, and frees the slots that have fallen silent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use pilotlight_bpf::probe::{OVERFLOW_SERIES, SeriesKey, Timer};

use super::{
    format::Value,
    totals::{EXPIRY, SeriesId, Totals},
};
use crate::{
    collect::budget::HistogramTally,
    config::probes::Key,
    host::workloads::Workloads,
    model::{Histogram, Labels, SECOND, text::printable},
};

/// No program still writes to a slot this long after its last key left.
const QUIET: u64 = SECOND;

/// Turns a key into labels.
pub struct Labeller {
    pub keys: Vec<Key>,
    /// One for each operand among the keys.
    pub values: Vec<Value>,
    pub workloads: Arc<Workloads>,
}

impl Labeller {
    fn labels(&self, raw: &SeriesKey) -> Labels {
        let mut labels = Labels::new();
        for key in &self.keys {
            match key {
                Key::Cpu => labels.set("cpu", raw.cpu.to_string()),
                Key::Comm => labels.set("comm", printable(&raw.comm)),
                Key::Pod if raw.cgroup != 0 => {
                    let workload = self.workloads.of_cgroup(raw.cgroup);
                    labels.extend([("namespace", &workload.namespace), ("pod", &workload.pod)]);
                }
                Key::Pod | Key::Value(_) => {}
            }
        }
        let shown = |(index, value): (usize, &Value)| {
            Some((value.label.clone(), value.format.show(raw.argument(index)?)))
        };
        labels.extend(self.values.iter().enumerate().filter_map(shown));
        labels
    }
}

struct Slot {
    series: SeriesId,
    tally: HistogramTally,
    /// What the probe's totals have of it.
    taken: Histogram,
    last_call: u64,
    /// Since when no key leads here.
    retired: Option<u64>,
}

impl Slot {
    fn new(series: SeriesId, now: u64) -> Self {
        Self {
            series,
            tally: HistogramTally::default(),
            taken: Histogram::default(),
            last_call: now,
            retired: None,
        }
    }

    /// What `estimate` has that was not taken before.
    fn take_new(&mut self, estimate: &Histogram) -> Histogram {
        let mut new = Histogram { sum: (estimate.sum - self.taken.sum).max(0.0), ..Histogram::default() };
        for (&index, count) in &estimate.buckets {
            new.add(index, count.saturating_sub(*self.taken.buckets.get(&index).unwrap_or(&0)));
        }
        let sum = self.taken.sum.max(estimate.sum);
        self.taken.merge(&new);
        self.taken.sum = sum;
        new
    }
}

/// The slots of one probe that are in use.
pub struct Slots {
    labeller: Labeller,
    slots: BTreeMap<u32, Slot>,
}

impl Slots {
    pub fn new(labeller: Labeller) -> Self {
        let mut slots = Self { labeller, slots: BTreeMap::new() };
        slots.clear();
        slots
    }

    /// Starts afresh, with the one slot that every probe has.
    pub fn clear(&mut self) {
        let series = if self.labeller.keys.is_empty() { SeriesId::Whole } else { SeriesId::Overflow };
        self.slots = [(OVERFLOW_SERIES, Slot::new(series, 0))].into();
    }

    /// The series that a slot counts for.
    pub fn series(&self, number: u32) -> Option<&SeriesId> {
        self.slots.get(&number).map(|slot| &slot.series)
    }

    /// Adds to `totals` what the slots have gained, and gives back those that are over.
    pub fn read(&mut self, timer: &mut Timer, scale: f64, now: u64, totals: &mut Totals) {
        self.review_keys(timer, now);
        let mut has_retired = false;
        for (&number, slot) in &mut self.slots {
            let counts = timer.histogram(number);
            let new = slot.take_new(&slot.tally.read(&counts, scale));
            // A probe that is not split shows its histogram before the first call.
            if new != Histogram::default() || slot.series == SeriesId::Whole {
                totals.add(&slot.series, &new, Duration::from_nanos(counts.longest), now);
                slot.last_call = now;
            } else if number != OVERFLOW_SERIES && slot.retired.is_none() && now > slot.last_call + EXPIRY {
                (slot.retired, has_retired) = (Some(now), true);
            }
        }
        if has_retired {
            self.review_keys(timer, now);
        }
        self.slots.retain(|&number, slot| {
            let is_over = slot.retired.is_some_and(|since| now > since + QUIET);
            if is_over && let Err(error) = timer.free_series(number) {
                tracing::warn!("a probe has one series less, since it cannot be used again: {error:#}");
            }
            !is_over
        });
    }

    /// Ends a period of estimates.
    pub fn settle(&mut self, timer: &Timer, scale: f64, now: u64) {
        self.review_keys(timer, now);
        self.slots.iter_mut().for_each(|(&number, slot)| slot.tally.settle(&timer.histogram(number), scale));
    }

    /// Takes in the slots that the kernel has begun, and has it forget the keys that are of no use.
    fn review_keys(&mut self, timer: &Timer, now: u64) {
        let Some(split) = &timer.options().split else { return };
        let keys = timer.series_keys();
        let (crowded, mut kept) = (keys.len() > split.max_keys() as usize * 3 / 4, BTreeSet::new());
        for (key, number) in keys {
            let series = SeriesId::Split(self.labeller.labels(&key));
            match self.slots.get(&number) {
                None => self.begin(timer, &key, number, Slot::new(series, now)),
                // A key whose pod has got a name, or lost it, starts afresh.
                Some(slot) if slot.retired.is_some() || slot.series != series => timer.forget_key(&key),
                Some(_) if crowded && !kept.insert(number) => timer.forget_key(&key),
                Some(_) => {}
            }
        }
    }

    /// A key that cannot be led to its twin keeps its slot, whose counts reach the same series.
    fn begin(&mut self, timer: &Timer, key: &SeriesKey, number: u32, mut slot: Slot) {
        let twin =
            self.slots.iter().find(|(_, other)| other.retired.is_none() && other.series == slot.series);
        if twin.is_some_and(|(&twin, _)| timer.redirect_key(key, twin).is_ok()) {
            slot.retired = Some(slot.last_call);
        }
        self.slots.insert(number, slot);
    }
}

#[cfg(test)]
mod root_tests {
    use std::{net::UdpSocket, time::Instant};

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
    fn a_silent_series_expires_and_its_slot_is_used_again() {
        let shared = Shared::load(None).expect("root");
        let split = Some(Split { comm: true, max_series: 1, ..Split::default() });
        let options = Options {
            attachment: Attachment::Softirq,
            softirq: Some(NET_RX),
            sample: 1,
            slow: None,
            split,
            readings: Vec::new(),
        };
        let mut timer = Timer::load(&shared, options).unwrap();
        let workloads = Workloads::discover(&crate::host::Host::own()).into();
        let mut slots = Slots::new(Labeller { keys: vec![Key::Comm], values: Vec::new(), workloads });
        let mut totals = Totals::default();
        totals.set_max_series(1);
        let mut read_at = |timer: &mut Timer, minute: u64| {
            slots.read(timer, 1.0, minute * 60 * SECOND, &mut totals);
            totals.expire(minute * 60 * SECOND);
            (totals.histograms().contains_key(&Labels::new()), totals.all.count())
        };

        receive_a_packet(&mut timer);
        let (_, count) = read_at(&mut timer, 0);
        let later = [1, 14, 17, 18].map(|minute| read_at(&mut timer, minute));
        assert_eq!(later, [(true, count), (true, count), (false, count), (false, count)]);
        assert_eq!(timer.histogram(1).nanoseconds, 0);
        receive_a_packet(&mut timer);
        assert!(matches!(read_at(&mut timer, 19), (true, more) if more > count));
    }
}
