//! For how long a loss is followed. It does no I/O.

use std::{collections::BTreeMap, ops::Range};

use crate::model::{Finding, Labels, SECOND};

const PAUSE: u64 = Finding::PAUSE.as_secs() * SECOND;
/// A socket is watched for this long after its last loss: its reader shows itself when it reads again.
const AFTERMATH: u64 = 10 * SECOND;
/// A loss that goes on is followed for this long at the start of each round.
const FOLLOWED: u64 = 60 * SECOND;
const ROUND: u64 = 300 * SECOND;
/// Sockets are watched for one part in this many of the time, and may be ahead of that by [`CREDIT`] of watching.
const PARTS: u64 = 4;
const CREDIT: u64 = 1800 * SECOND;
/// A place that has lost nothing for this long is new again. Half of the credit is kept for new ones.
const REMEMBERED: u64 = 600 * SECOND;
const MAX_PLACES: usize = 256;

/// Where packets are lost.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub labels: Labels,
    pub is_socket: bool,
}

struct Run {
    began: u64,
    last_loss: u64,
    is_first: bool,
}

/// The places that have lost packets lately.
pub struct Schedule {
    runs: BTreeMap<Place, Run>,
    /// When the time that sockets have been watched will have been earned.
    earned_at: u64,
    last_reading: u64,
}

impl Schedule {
    pub fn new(now: u64) -> Self {
        Self { runs: BTreeMap::new(), earned_at: now, last_reading: now }
    }

    /// Notes the places that lost packets within `span`, and whether any socket was watched since the last call.
    pub fn advance(&mut self, span: &Range<u64>, places: impl Iterator<Item = Place>, was_watching: bool) {
        let (now, before) = (span.end, std::mem::replace(&mut self.last_reading, span.end));
        if was_watching {
            self.earned_at = self.earned_at.max(before) + (now - before) * PARTS;
        }
        self.runs.retain(|_, run| now - run.last_loss < REMEMBERED);
        for place in places {
            if self.runs.len() >= MAX_PLACES && !self.runs.contains_key(&place) {
                let oldest =
                    self.runs.iter().min_by_key(|(_, run)| run.last_loss).map(|(own, _)| own.clone());
                oldest.map(|oldest| self.runs.remove(&oldest));
            }
            let run = self.runs.entry(place).or_insert(Run { began: now, last_loss: now, is_first: true });
            if span.start > run.last_loss + PAUSE {
                (run.began, run.is_first) = (now, false);
            }
            run.last_loss = now;
        }
    }

    /// Whether any loss calls for a reading every second.
    pub fn is_following(&self, now: u64) -> bool {
        self.runs.keys().any(|place| self.is_watched(place, now))
    }

    /// Whether this one does.
    pub fn is_watched(&self, place: &Place, now: u64) -> bool {
        let Some(run) = self.runs.get(place) else { return false };
        let credit = if run.is_first && now - run.began < FOLLOWED { CREDIT } else { CREDIT / 2 };
        let is_affordable = !place.is_socket || self.earned_at <= now + credit * (PARTS - 1);
        let aftermath = if place.is_socket { AFTERMATH } else { PAUSE };
        is_affordable && now - run.last_loss <= aftermath && (now - run.began) % ROUND < FOLLOWED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn socket(port: u16) -> Place {
        Place { labels: Labels::from([("port", port.to_string())]), is_socket: true }
    }

    /// The seconds in which port 53 is watched, if it loses packets in those that `loses` accepts.
    fn watched(schedule: &mut Schedule, seconds: Range<u64>, loses: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut is_watching = false;
        let step = |&second: &u64| {
            let now = second * SECOND;
            schedule.advance(
                &(now - SECOND..now),
                loses(second).then(|| socket(53)).into_iter(),
                is_watching,
            );
            is_watching = schedule.is_watched(&socket(53), now);
            is_watching
        };
        seconds.filter(step).collect()
    }

    #[test]
    fn a_short_loss_is_watched_until_ten_seconds_after_it() {
        let seconds = watched(&mut Schedule::new(0), 1..100, |second| (20..25).contains(&second));
        assert_eq!(seconds, Vec::from_iter(20..=34));
    }

    #[test]
    fn a_loss_that_never_ends_is_watched_for_one_minute_in_five() {
        let seconds = watched(&mut Schedule::new(0), 1..601, |_| true);
        assert_eq!(seconds, Vec::from_iter((1..61).chain(301..361)));
    }

    #[test]
    fn one_that_keeps_coming_back_gets_a_quarter_of_the_time_and_leaves_room_for_a_new_one() {
        let (mut schedule, day) = (Schedule::new(0), 86_400);
        let seconds = watched(&mut schedule, 1..day, |second| second % 8 == 0);
        assert!((day / 4..day / 4 + 1000).contains(&(seconds.len() as u64)), "{}", seconds.len());
        let now = day * SECOND;
        schedule.advance(&(now - SECOND..now), [socket(514)].into_iter(), true);
        assert!(schedule.is_watched(&socket(514), now));
    }
}
