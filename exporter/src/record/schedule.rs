//! The window clock. Windows are laid out on the monotonic clock, and dated by the wall clock as they close.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use super::tally::{Entry, Tally};
use crate::model::{Clock, CountedTable, SECOND, Window, WindowPart};

/// A wall clock that moves more than this against the monotonic one has been stepped.
const CLOCK_STEP: Duration = Duration::from_secs(1);
/// How long a window that has ended waits for its stacks. Those that come later go into the next.
const PATIENCE: u64 = 10 * SECOND;

struct OpenWindow {
    end: u64,
    tallies: Vec<Tally>,
    /// When the collectors gave their part, which they do as soon as the window ends.
    ended: Option<(u64, WindowPart)>,
}

/// The windows that have not been closed. Stacks arrive a little late, so there may be several.
pub(super) struct Schedule {
    length: Duration,
    /// When the oldest began, by both clocks.
    start: (u64, SystemTime),
    /// The oldest first. The last has not ended.
    open: VecDeque<OpenWindow>,
    /// Every stack up to this time has been added.
    pub stacks_until: u64,
}

impl Schedule {
    pub fn new(length: Duration, clock: &dyn Clock) -> Self {
        let now = clock.now();
        let mut schedule =
            Self { length, start: (now, clock.wall_at(now)), open: VecDeque::new(), stacks_until: now };
        schedule.open_after(now);
        schedule
    }

    pub fn length(&self) -> Duration {
        self.length
    }

    /// When a window is next due to end or to close.
    pub fn next_due(&self) -> u64 {
        let ends = self.open.iter().find(|window| window.ended.is_none()).map(|window| window.end);
        ends.into_iter().chain(self.closes_at()).min().unwrap_or(0)
    }

    /// The end of the latest window that is over by `time`, if it has yet to get its part.
    pub fn awaiting_part(&mut self, time: u64) -> Option<u64> {
        let latest = self.index_at(time).checked_sub(1)?;
        Some(&self.open[latest]).filter(|window| window.ended.is_none()).map(|window| window.end)
    }

    /// Gives the collectors' part to the latest window that is over by `end`. Any before it, which
    /// pilotlight slept through, have none.
    pub fn set_part(&mut self, end: u64, now: u64, part: WindowPart) {
        let (over, mut part) = (self.index_at(end), Some(part));
        for window in self.open.range_mut(..over).rev() {
            window
                .ended
                .get_or_insert((now, WindowPart::default()))
                .1
                .absorb(part.take().unwrap_or_default());
        }
    }

    /// Adds a stack to the windows of its time. What belongs in a closed one goes to the oldest that is not.
    pub fn add(&mut self, entry: &Entry) {
        for index in self.index_at(entry.start())..=self.index_at(entry.time) {
            let span = index.checked_sub(1).map_or(0, |before| self.open[before].end)..self.open[index].end;
            let tallies = &mut self.open[index].tallies;
            let place = tallies.iter().position(|tally| tally.kind == entry.kind).unwrap_or_else(|| {
                tallies.push(Tally::new(entry.kind));
                tallies.len() - 1
            });
            tallies[place].add(entry, &span);
        }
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

    /// Takes the oldest window, if it has its part and its stacks are in or overdue. What was counted apart
    /// from its stacks is not in it yet.
    pub fn close(&mut self, clock: &dyn Clock) -> Option<(Window, CountedTable)> {
        self.closes_at().filter(|&due| due <= clock.now())?;
        let OpenWindow { end: at, tallies, ended } = self.open.pop_front()?;
        let (_, mut part) = ended?;
        let observations = std::mem::take(&mut part.observations);
        let (counted, (latencies, increases)) = (std::mem::take(&mut part.counted), part.into_sums());
        let length = Duration::from_nanos(at - self.start.0);
        let (mut start, end) = (self.start.1, clock.wall_at(at));
        let drift = end.duration_since(start + length).unwrap_or_else(|early| early.duration());
        if drift > CLOCK_STEP || end <= start {
            start = end - length;
        }
        self.start = (at, end);
        let profiles = tallies.into_iter().map(|tally| tally.finish(start, end));
        let profiles = profiles.filter(|profile| !profile.samples.is_empty()).collect();
        Some((Window { start, end, profiles, latencies, increases, observations }, counted))
    }

    /// About the memory of the open windows' samples.
    pub fn bytes(&self) -> usize {
        self.open.iter().flat_map(|window| &window.tallies).map(Tally::bytes).sum()
    }

    fn closes_at(&self) -> Option<u64> {
        let oldest = self.open.front()?;
        oldest.ended.as_ref().map(|(at, _)| if oldest.end <= self.stacks_until { 0 } else { at + PATIENCE })
    }

    fn index_at(&mut self, time: u64) -> usize {
        while let Some(last) = self.open.back().filter(|last| last.end <= time) {
            self.open_after(last.end);
        }
        self.open.partition_point(|window| window.end <= time)
    }

    fn open_after(&mut self, start: u64) {
        self.open.push_back(OpenWindow {
            end: start + self.length.as_nanos() as u64,
            tallies: Vec::new(),
            ended: None,
        });
    }
}
