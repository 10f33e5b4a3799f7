//! When a namespace's counters are worth reading. Its `netstat` costs five times its link statistics.

use crate::model::SECOND;

/// Counters that stand still go unread for this long for each namespace that there is, and at most the second.
const QUIET_INTERVAL: [u64; 2] = [SECOND / 4, 30 * SECOND];
/// While the tracepoint sees every drop, the other counters are read only so that they cannot drift from it.
const ALL_INTERVAL: u64 = 300 * SECOND;
/// An interface counts a packet a moment before the stack can drop it, so one reading is not enough.
const READINGS_AFTER_TRAFFIC: u8 = 2;

/// How much of a namespace is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Links,
    /// Also what the tracepoint never sees or cannot tell: `netstat` and conntrack.
    Untraced,
    All,
}

/// What a reading asks of every namespace.
#[derive(Clone, Copy)]
pub struct Turn {
    pub time: u64,
    /// Whether counters that stood still last time must not wait.
    pub is_urgent: bool,
    /// Whether the counters are all there is.
    pub is_untraced: bool,
    pub namespaces: usize,
}

/// One namespace's.
#[derive(Clone, Copy, Debug, Default)]
pub struct CounterSchedule {
    traffic: Option<u64>,
    readings_due: u8,
    /// When counters were last read, and when all of them were.
    last: Option<u64>,
    last_of_all: Option<u64>,
    is_moving: bool,
}

impl CounterSchedule {
    /// `traffic` is the packets that the namespace's interfaces have carried, if that is known: without
    /// a packet no counter moves.
    pub fn due(&mut self, traffic: Option<u64>, turn: Turn) -> Depth {
        if traffic.is_none() || traffic != self.traffic {
            (self.traffic, self.readings_due) = (traffic, READINGS_AFTER_TRAFFIC);
        }
        // A second's slack keeps windows that come a little early from missing their turn.
        let is_older = |last: Option<u64>, age| last.is_none_or(|read| turn.time - read + SECOND >= age);
        let quiet = (QUIET_INTERVAL[0] * turn.namespaces as u64).min(QUIET_INTERVAL[1]);
        if is_older(self.last_of_all, ALL_INTERVAL) || (turn.is_untraced && self.readings_due > 0) {
            Depth::All
        } else if self.is_moving || (self.readings_due > 0 && (turn.is_urgent || is_older(self.last, quiet)))
        {
            Depth::Untraced
        } else {
            Depth::Links
        }
    }

    /// Notes a reading of counters: whether they had moved, and whether they may without a packet.
    pub fn note(&mut self, depth: Depth, is_moving: bool, may_move: bool, now: u64) {
        (self.last, self.is_moving) = (Some(now), is_moving);
        self.last_of_all = (depth == Depth::All).then_some(now).or(self.last_of_all);
        self.readings_due = self.readings_due.saturating_sub(1).max(may_move.into());
    }
}
