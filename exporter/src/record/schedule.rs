//! The window clock. Windows are laid out on the monotonic clock, and dated by the wall clock as they close.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use super::tally::{Entry, Tally};
use crate::model::{Clock, Window};

/// A wall clock that moves more than this against the monotonic one has been stepped.
const CLOCK_STEP: Duration = Duration::from_secs(1);

struct OpenWindow {
    end: u64,
    tallies: Vec<Tally>,
}

/// The windows that have not been closed. Stacks arrive a little late, so there may be several.
pub(super) struct Schedule {
    length: Duration,
    /// When the oldest began, by both clocks.
    start: (u64, SystemTime),
    /// The oldest first, and never empty.
    open: VecDeque<OpenWindow>,
}

impl Schedule {
    pub fn new(length: Duration, clock: &dyn Clock) -> Self {
        let now = clock.now();
        let mut schedule = Self { length, start: (now, clock.wall_at(now)), open: VecDeque::new() };
        schedule.open_after(now);
        schedule
    }

    pub fn length(&self) -> Duration {
        self.length
    }

    /// When the oldest window ends.
    pub fn next_end(&self) -> u64 {
        self.open[0].end
    }

    /// Adds a stack to the window of its time; if that is closed already, to the oldest that is not.
    pub fn add(&mut self, entry: &Entry) {
        let index = self.index_at(entry.time);
        let tallies = &mut self.open[index].tallies;
        let place = tallies.iter().position(|tally| tally.kind == entry.kind).unwrap_or_else(|| {
            tallies.push(Tally::new(entry.kind));
            tallies.len() - 1
        });
        tallies[place].add(entry);
    }

    /// Ends the current window at `now`. Those that follow have the new length.
    pub fn restart(&mut self, now: u64, length: Duration) {
        let now = now.max(self.start.0 + 1);
        let index = self.index_at(now - 1);
        self.length = length;
        self.open[index].end = now;
        for later in index + 1..self.open.len() {
            self.open[later].end = self.open[later - 1].end + length.as_nanos() as u64;
        }
    }

    /// Takes the oldest window, with its profiles alone.
    pub fn close(&mut self, clock: &dyn Clock) -> Window {
        self.index_at(self.next_end());
        let OpenWindow { end: at, tallies } = self.open.pop_front().expect("a window is always open");
        let length = Duration::from_nanos(at - self.start.0);
        let (mut start, end) = (self.start.1, clock.wall_at(at));
        let drift = end.duration_since(start + length).unwrap_or_else(|early| early.duration());
        if drift > CLOCK_STEP || end <= start {
            start = end - length;
        }
        self.start = (at, end);
        let profiles = tallies.into_iter().map(|tally| tally.finish(start, end)).collect();
        Window { start, end, profiles, latencies: Vec::new(), increases: Vec::new() }
    }

    /// About the memory of the open windows' samples.
    pub fn bytes(&self) -> usize {
        self.open.iter().flat_map(|window| &window.tallies).map(Tally::bytes).sum()
    }

    fn index_at(&mut self, time: u64) -> usize {
        while let Some(last) = self.open.back().filter(|last| last.end <= time) {
            self.open_after(last.end);
        }
        self.open.partition_point(|window| window.end <= time)
    }

    fn open_after(&mut self, start: u64) {
        self.open.push_back(OpenWindow { end: start + self.length.as_nanos() as u64, tallies: Vec::new() });
    }
}
