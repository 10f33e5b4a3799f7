//! Keeps a file that sticks or crawls from costing its wait again and again.

use std::{
    hash::{BuildHasher, Hash},
    io,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};

/// An operation that has run this long is taken to be stuck.
const STUCK: Duration = Duration::from_secs(1);
/// Operations that take longer are held against their place.
const SLOW: Duration = Duration::from_millis(100);
/// A slow place may cost this much waiting at a stretch, and from then on one part in [`REST`] of the time.
const TOLERATED: Duration = Duration::from_secs(2);
const REST: u32 = 10;
/// With this many bad places, their whole file system is.
const BAD_IN_A_GROUP: usize = 4;
/// Each stuck operation holds a thread.
const MAX_RECORDS: usize = 512;

/// What an operation may wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    group: Option<Group>,
    item: u64,
}

/// Places that tend to fail together, by their device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Group {
    Files(u64),
    /// A name can stick because of what is mounted there, which says nothing of its neighbours' content.
    Names(u64),
}

impl Place {
    pub fn new(group: Option<Group>, item: impl Hash) -> Self {
        Self { group, item: FxBuildHasher.hash_one(item) }
    }
}

#[derive(Default)]
pub(super) struct Stalls(Mutex<Records>);

#[derive(Default)]
struct Records {
    /// The operations in progress, and when each began.
    running: Vec<(Place, Instant)>,
    /// Slow places, and when each will have rested enough for all that it has cost.
    slow: Vec<(Place, Instant)>,
}

impl Stalls {
    /// Runs an operation, unless its place is bad.
    pub fn attend<T>(&self, place: Place, operation: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if self.0.lock().is_bad(place, Instant::now()) {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
        self.watch(place, operation)
    }

    /// Runs an operation that cannot be left out.
    pub fn watch<T>(&self, place: Place, operation: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        self.0.lock().running.push((place, began));
        let result = operation();
        self.0.lock().end(place, began, Instant::now());
        result
    }
}

impl Records {
    fn is_bad(&self, place: Place, now: Instant) -> bool {
        let stuck = self.running.iter().filter(|(_, began)| now >= *began + STUCK);
        let resting = self.slow.iter().filter(|(_, rested)| *rested > now + TOLERATED * (REST - 1));
        let bad: FxHashSet<_> = stuck.chain(resting).map(|(place, _)| *place).collect();
        let in_group = bad.iter().filter(|other| other.group.is_some() && other.group == place.group);
        bad.contains(&place) || in_group.count() >= BAD_IN_A_GROUP || self.running.len() >= MAX_RECORDS
    }

    fn end(&mut self, place: Place, began: Instant, now: Instant) {
        if let Some(index) = self.running.iter().position(|running| *running == (place, began)) {
            self.running.swap_remove(index);
        }
        self.slow.retain(|(_, rested)| *rested > now);
        if now - began >= SLOW {
            let rest = (now - began).min(TOLERATED) * REST;
            match self.slow.iter().position(|(known, _)| *known == place) {
                Some(index) => self.slow[index].1 += rest,
                None if self.slow.len() < MAX_RECORDS => self.slow.push((place, now + rest)),
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(device: u64, inode: u64) -> Place {
        Place::new(Some(Group::Files(device)), inode)
    }

    #[test]
    fn a_stuck_file_costs_only_itself_until_its_file_system_has_several() {
        let (mut records, began) = (Records::default(), Instant::now());
        let later = began + Duration::from_secs(2);
        records.running.push((file(1, 1), began));
        assert!(!records.is_bad(file(1, 1), began));
        assert!(records.is_bad(file(1, 1), later) && !records.is_bad(file(1, 9), later));
        records.running.extend((2..5).map(|inode| (file(1, inode), began)));
        assert!(records.is_bad(file(1, 9), later) && !records.is_bad(file(2, 9), later));
    }

    #[test]
    fn a_file_that_always_just_makes_its_deadline_gets_a_tenth_of_the_time() {
        let (mut records, start, read) = (Records::default(), Instant::now(), Duration::from_millis(900));
        let mut reads = 0;
        for began in (0..1000).map(|step| start + read * step) {
            if !records.is_bad(file(1, 1), began) {
                records.end(file(1, 1), began, began + read);
                reads += 1;
            }
        }
        assert!((90..=110).contains(&reads), "{reads}");
    }
}
