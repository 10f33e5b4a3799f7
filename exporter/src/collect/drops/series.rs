//! The series of `pilotlight_packet_drops_total`: bounded, expiring, and starting at zero.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use super::{
    classify::Cause,
    namespaces::{DropLocation, HOST},
};
use crate::{config::drops::Class, model::Labels};

/// A series at a place that still exists is forgotten after this long without a drop.
const IDLE: Duration = Duration::from_secs(3600);

/// A series of losses begins with a zero, which lets `rate()` see the first drops.
#[derive(Clone, Copy)]
enum Start {
    Unread,
    ZeroUntil(Instant),
}

struct Entry {
    packets: f64,
    start: Start,
    touched: Instant,
    /// When its place was last seen to exist.
    present: Instant,
}

/// Drops by cause and place.
#[derive(Default)]
pub struct DropSeries {
    /// The most series; benign and policy drops may take half.
    pub limit: usize,
    entries: BTreeMap<(Cause, DropLocation), Entry>,
    /// How many of the entries are not of losses.
    harmless: usize,
    overflow: BTreeMap<Labels, Entry>,
}

impl Entry {
    fn new(class: Class, now: Instant) -> Self {
        let start = if class == Class::Loss { Start::Unread } else { Start::ZeroUntil(now) };
        Self { packets: 0.0, start, touched: now, present: now }
    }

    fn show(&mut self, zero_for: Duration, now: Instant) -> f64 {
        match self.start {
            Start::ZeroUntil(end) if now >= end => return self.packets.round(),
            Start::ZeroUntil(_) => {}
            Start::Unread => self.start = Start::ZeroUntil(now + zero_for),
        }
        0.0
    }
}

impl DropSeries {
    /// Counts drops. Zero of them makes a series, or keeps it. With no `location` they go to overflow.
    pub fn add(&mut self, cause: &Cause, location: Option<&DropLocation>, packets: f64, now: Instant) {
        let is_loss = cause.class == Class::Loss;
        let has_room = self.entries.len() < self.limit && (is_loss || self.harmless < self.limit / 2);
        let key = location.map(|location| (cause.clone(), location.clone()));
        let entry = match key.filter(|key| has_room || self.entries.contains_key(key)) {
            Some(key) => self.entries.entry(key).or_insert_with(|| {
                self.harmless += usize::from(!is_loss);
                Entry::new(cause.class, now)
            }),
            None => {
                let labels = cause.labels();
                let kept = ["direction", "class"].map(|name| (name, labels.get(name)));
                let labels = Labels::from(kept).with("overflow", "true");
                self.overflow.entry(labels).or_insert_with(|| Entry::new(cause.class, now))
            }
        };
        entry.packets += packets;
        (entry.touched, entry.present) = (now, now);
    }

    /// Forgets idle series, and those whose place has not been among `existing` for `grace`.
    pub fn expire(&mut self, existing: &HashSet<DropLocation>, grace: Duration, now: Instant) {
        self.entries.retain(|(_, location), entry| {
            if location.netns.is_empty() || existing.contains(&link_of(location)) {
                entry.present = now;
            }
            now - entry.present <= grace && now - entry.touched <= IDLE.max(grace)
        });
        self.harmless = self.entries.keys().filter(|(cause, _)| cause.class != Class::Loss).count();
    }

    /// The interfaces at which there is a series of losses.
    pub fn lossy_links(&self) -> HashSet<DropLocation> {
        let lossy = self.entries.keys().filter(|(cause, _)| cause.class == Class::Loss);
        lossy.map(|(_, location)| link_of(location)).collect()
    }

    /// Each series with its value. A new series of losses is 0 the first time, and `zero_for` longer.
    pub fn show(&mut self, zero_for: Duration, now: Instant) -> impl Iterator<Item = (Labels, f64)> {
        let own = self.entries.iter_mut().map(move |((cause, location), entry)| {
            (location.label(cause.labels()), entry.show(zero_for, now))
        });
        own.chain(
            self.overflow.iter_mut().map(move |(labels, entry)| (labels.clone(), entry.show(zero_for, now))),
        )
    }

    /// How many series there are, but for overflow.
    pub fn len(&self) -> usize {
        self.entries.len()
    }
}

/// The host's interfaces belong to no pod, though a socket's drops there may.
fn link_of(location: &DropLocation) -> DropLocation {
    match location.netns.as_str() {
        HOST => DropLocation { namespace: String::new(), pod: String::new(), ..location.clone() },
        _ => location.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::classify::Direction, *};

    fn cause(reason: &str) -> Cause {
        Cause::new(reason, "", Direction::Rx, &BTreeMap::new())
    }

    fn location(number: usize) -> DropLocation {
        DropLocation { netns: number.to_string(), interface: "eth0".to_owned(), ..DropLocation::default() }
    }

    #[test]
    fn noise_leaves_room_for_losses_and_no_packet_is_forgotten() {
        let (mut series, now) = (DropSeries { limit: 20, ..DropSeries::default() }, Instant::now());
        (0..100).for_each(|pod| series.add(&cause("NO_SOCKET"), Some(&location(pod)), 1.0, now));
        (0..15).for_each(|pod| series.add(&cause("CPU_BACKLOG"), Some(&location(pod)), 1.0, now));
        let hold = Duration::from_secs(15);
        for time in [now, now + hold / 2] {
            assert_eq!(
                series.show(hold, time).map(|(_, packets)| packets).sum::<f64>(),
                100.0,
                "losses start at zero"
            );
        }
        let shown: BTreeMap<Labels, f64> = series.show(hold, now + hold).collect();
        let overflow = |class| Labels::from([("class", class), ("direction", "rx"), ("overflow", "true")]);
        assert_eq!((shown.len(), shown[&overflow("benign")], shown[&overflow("loss")]), (22, 90.0, 5.0));
    }

    #[test]
    fn a_series_outlives_its_interface_only_briefly_and_its_last_drop_by_an_hour() {
        let (mut series, start) = (DropSeries { limit: 20, ..DropSeries::default() }, Instant::now());
        (0..2).for_each(|pod| series.add(&cause("CPU_BACKLOG"), Some(&location(pod)), 1.0, start));
        for (seconds, left) in [(100, 2), (121, 1), (3599, 1), (3601, 0)] {
            series.expire(
                &HashSet::from([location(0)]),
                Duration::from_secs(120),
                start + Duration::from_secs(seconds),
            );
            assert_eq!(series.len(), left, "after {seconds} s");
        }
    }
}
