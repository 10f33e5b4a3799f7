//! When a namespace's counters are worth reading. Its `netstat` costs five times its link statistics.

use crate::{collect::drops::counters::Counters, model::SECOND};

/// The longest that counters which stand still go unread, while there is traffic.
const QUIET_INTERVAL: u64 = 30 * SECOND;
/// An interface counts a packet a moment before the stack can drop it, so one reading is not enough.
const READINGS_AFTER_TRAFFIC: u8 = 2;

/// One namespace's.
#[derive(Clone, Copy, Debug, Default)]
pub struct CounterSchedule {
    traffic: Option<u64>,
    readings_due: u8,
    /// When the counters were last read, and what they were.
    last: Option<(u64, Counters)>,
    moved: bool,
}

impl CounterSchedule {
    /// `traffic` is the packets that the namespace's interfaces have carried, if that is known: without
    /// a packet no counter moves. Unless they are `urgent`, counters that stood still last time may wait.
    pub fn is_due(&mut self, traffic: Option<u64>, urgent: bool, now: u64) -> bool {
        if traffic.is_none() || traffic != self.traffic {
            (self.traffic, self.readings_due) = (traffic, READINGS_AFTER_TRAFFIC);
        }
        // A second's slack keeps windows that come a little early from missing their turn.
        let is_old = self.last.is_none_or(|(read, _)| now - read + SECOND >= QUIET_INTERVAL);
        self.readings_due > 0 && (urgent || self.moved || is_old)
    }

    /// Notes a reading.
    pub fn note(&mut self, counters: Counters, now: u64) {
        self.moved = self.last.is_some_and(|(_, last)| last != counters);
        (self.last, self.readings_due) = (Some((now, counters)), self.readings_due.saturating_sub(1));
    }
}
