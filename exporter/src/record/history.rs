//! The bounded run of recent windows in memory, and what goes with them: snapshots, incidents and the data folder.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    cursor::{Cursor, Place},
    incidents::Incidents,
    merge::merge,
    store::{Archive, Contents, Position},
};
use crate::model::{Labels, Metrics, ProfileKind, Window, time::as_nanos};

/// A merged window spans no more than this, so that old time ranges can still be told apart.
const MAX_MERGED_SPAN: Duration = Duration::from_secs(300);
/// The newest windows are never merged.
const UNMERGED_WINDOWS: usize = 6;

/// Windows, the oldest first.
pub struct History {
    /// Taken before a cursor's place, where both are.
    pub(super) state: Mutex<State>,
    pub(super) pushed: watch::Sender<u64>,
    /// Windows that ended by this time are those of earlier runs.
    pub(super) began: SystemTime,
    incidents: Mutex<Incidents>,
    /// Counts all that the data folder has to follow.
    changes: Mutex<u64>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    span: Duration,
    vocabulary: Vocabulary,
    pub entries: VecDeque<Entry>,
    pub next_sequence: u64,
    cursors: Vec<Weak<Mutex<Place>>>,
    snapshots: VecDeque<Snapshot>,
    /// Windows past their time that a snapshot holds.
    held: Vec<Arc<Window>>,
    pub archive: Option<Arc<Archive>>,
    /// Where the sinks of the last run had come to. It is of no use once this run has a window.
    resumable: BTreeMap<String, Position>,
    evicted: u64,
    merged: u64,
}

/// What windows may hold.
#[derive(Clone, Default)]
pub struct Vocabulary {
    pub kinds: Vec<ProfileKind>,
    pub counters: Vec<&'static str>,
}

pub(super) struct Entry {
    /// The number of the last window in it.
    pub sequence: u64,
    pub window: Arc<Window>,
}

/// A stretch of time whose windows are kept from eviction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The name of the `events` entry that took it.
    pub name: String,
    /// When the event matched.
    #[serde(with = "as_nanos")]
    pub at: SystemTime,
    #[serde(with = "as_nanos")]
    pub from: SystemTime,
    #[serde(with = "as_nanos")]
    pub until: SystemTime,
}

pub(super) fn overlaps(window: &Window, from: SystemTime, until: SystemTime) -> bool {
    window.start < until && window.end > from
}

impl History {
    /// An empty history that keeps windows for `span`.
    pub fn new(span: Duration) -> Arc<Self> {
        Self::beginning_at(span, SystemTime::now())
    }

    /// The same, whose first window will begin at `began`.
    pub fn beginning_at(span: Duration, began: SystemTime) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { span, ..State::default() }),
            pushed: watch::Sender::new(0),
            began,
            incidents: Mutex::default(),
            changes: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    /// Changes how long windows are kept, from the next one on.
    pub fn set_span(&self, span: Duration) {
        self.state.lock().span = span;
    }

    /// Declares a kind of profile that windows may hold.
    pub fn register(&self, kind: ProfileKind) {
        let kinds = &mut self.state.lock().vocabulary.kinds;
        kinds.extend((!kinds.contains(&kind)).then_some(kind));
    }

    /// The kinds of profile, in the order in which they were declared.
    pub fn kinds(&self) -> Vec<ProfileKind> {
        self.state.lock().vocabulary.kinds.clone()
    }

    /// Declares counters whose increases windows may hold.
    pub fn register_counters(&self, names: &[&'static str]) {
        self.state.lock().vocabulary.counters.extend(names);
    }

    /// The counters that were declared.
    pub fn counters(&self) -> Vec<&'static str> {
        self.state.lock().vocabulary.counters.clone()
    }

    /// The kinds and the counters.
    pub(super) fn vocabulary(&self) -> Vocabulary {
        self.state.lock().vocabulary.clone()
    }

    /// Adds the newest window, and forgets those past their time.
    pub fn push(&self, window: Window) {
        let mut state = self.state.lock();
        let sequence = state.next_sequence;
        state.next_sequence += 1;
        state.resumable.clear();
        state.entries.push_back(Entry { sequence, window: Arc::new(window) });
        // Lengths are summed, not times compared, so that a step of the clock evicts nothing.
        let mut kept: Duration = state.entries.iter().map(|entry| entry.window.length()).sum();
        while let Some(oldest) = state.entries.front().map(|entry| entry.window.length())
            && state.entries.len() > 1
            && kept - oldest >= state.span
        {
            kept -= oldest;
            state.retire_oldest();
        }
        drop(state);
        self.pushed.send_replace(sequence + 1);
        self.announce_change();
    }

    /// Gives up a little to save memory: by merging old windows if `merge` is set and that halves
    /// their size, else by evicting the oldest. False if only the newest window is left.
    pub fn shrink(&self, merge: bool) -> bool {
        let mut state = self.state.lock();
        if merge && state.merge_old() {
            return true;
        }
        if state.entries.len() > UNMERGED_WINDOWS || (state.held.is_empty() && state.entries.len() > 1) {
            state.retire_oldest();
        } else if !state.held.is_empty() {
            state.held.remove(0);
        } else {
            return false;
        }
        state.evicted += 1;
        true
    }

    /// The memory of all windows, without the stacks and labels that they share.
    pub fn bytes(&self) -> usize {
        self.state.lock().windows().map(|window| window.bytes()).sum()
    }

    /// The windows in memory that overlap a time range, the oldest first.
    pub fn windows(&self, from: SystemTime, until: SystemTime) -> Vec<Arc<Window>> {
        self.state.lock().windows().filter(|window| overlaps(window, from, until)).cloned().collect()
    }

    /// Reads or changes the list of incidents.
    pub fn incidents<T>(&self, work: impl FnOnce(&mut Incidents) -> T) -> T {
        work(&mut self.incidents.lock())
    }

    /// Takes in what a data folder holds.
    pub(super) fn adopt(&self, archive: Arc<Archive>, contents: Contents) {
        let mut incidents = self.incidents.lock();
        for stored in contents.incidents {
            if incidents.get(&stored.id).is_none() {
                incidents.put(stored);
            }
        }
        let (state, stored) = (&mut *self.state.lock(), contents.state.unwrap_or_default());
        for snapshot in stored.snapshots.into_iter().rev() {
            if !state.snapshots.contains(&snapshot) {
                state.snapshots.push_front(snapshot);
            }
        }
        state.archive = Some(archive);
        if state.next_sequence == 0 {
            state.resumable = stored.sinks;
            for place in state.cursors.iter().filter_map(Weak::upgrade) {
                let place = &mut *place.lock();
                place.passed = place
                    .name
                    .and_then(|name| state.resumable.remove(name))
                    .map_or(place.passed, |own| own.0);
            }
        }
        self.pushed.send_modify(|_| {});
    }

    /// Leaves the history with what is in memory.
    pub(super) fn forget_archive(&self) {
        self.state.lock().archive = None;
    }

    /// How far each sink has come.
    pub(super) fn positions(&self) -> BTreeMap<String, Position> {
        let state = self.state.lock();
        let position = |place: Arc<Mutex<Place>>| {
            let place = place.lock();
            Some((place.name?.to_owned(), Position(place.passed)))
        };
        state
            .resumable
            .clone()
            .into_iter()
            .chain(state.cursors.iter().filter_map(Weak::upgrade).filter_map(position))
            .collect()
    }

    /// Wakes the threads that follow the history.
    pub fn announce_change(&self) {
        *self.changes.lock() += 1;
        self.changed.notify_all();
    }

    /// A number that every change raises.
    pub(super) fn changes(&self) -> u64 {
        *self.changes.lock()
    }

    /// Waits until that number is no longer `seen`.
    pub(super) fn wait_for_change(&self, seen: u64, patience: Duration) {
        self.changed.wait_while_for(&mut self.changes.lock(), |changes| *changes == seen, patience);
    }

    /// Keeps a stretch of time from eviction. Past `most` snapshots, the oldest is released.
    pub fn keep(&self, snapshot: Snapshot, most: usize) {
        let state = &mut *self.state.lock();
        state.snapshots.push_back(snapshot);
        state.snapshots.drain(..state.snapshots.len().saturating_sub(most));
        state
            .held
            .retain(|window| state.snapshots.iter().any(|kept| overlaps(window, kept.from, kept.until)));
    }

    /// The snapshots, the oldest first.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        self.state.lock().snapshots.iter().cloned().collect()
    }

    /// A cursor at the next window to be pushed.
    pub fn cursor(self: &Arc<Self>) -> Cursor {
        self.new_cursor(None, |state| state.next_sequence)
    }

    /// The cursor of a sink. At the start it is where the last run left it, if the data folder knows.
    pub fn cursor_of(self: &Arc<Self>, sink: &'static str) -> Cursor {
        self.new_cursor(Some(sink), |state| state.next_sequence)
    }

    /// A cursor at the oldest window in memory.
    pub(super) fn cursor_at_oldest(self: &Arc<Self>) -> Cursor {
        self.new_cursor(None, |state| {
            state.entries.front().map_or(state.next_sequence, |entry| entry.sequence)
        })
    }

    fn new_cursor(self: &Arc<Self>, name: Option<&'static str>, next: fn(&State) -> u64) -> Cursor {
        let state = &mut *self.state.lock();
        let now = state.entries.back().map_or(self.began, |entry| entry.window.end);
        let passed = name.and_then(|name| state.resumable.remove(name)).map_or(now, |own| own.0);
        let place = Arc::new(Mutex::new(Place {
            name,
            next: next(state),
            passed,
            given: None,
            is_given_earlier_run: false,
            missed: 0,
        }));
        state.cursors.retain(|cursor| cursor.strong_count() > 0);
        state.cursors.push(Arc::downgrade(&place));
        Cursor { history: self.clone(), place }
    }

    /// Reports how far back the history reaches, and what the memory limit has cost it.
    pub fn metrics(&self, out: &mut Metrics) {
        self.incidents.lock().metrics(out);
        let state = self.state.lock();
        let kept: Duration = state.entries.iter().map(|entry| entry.window.length()).sum();
        out.gauge(
            "pilotlight_history_seconds",
            "How far back the history in memory reaches.",
            Labels::new(),
            kept.as_secs_f64(),
        );
        let help = "Windows merged into a neighbour to save memory.";
        out.counter("pilotlight_history_merges_total", help, Labels::new(), state.merged as f64);
        let help = "Windows evicted before their time to keep within limits.memory.";
        out.counter("pilotlight_history_evictions_total", help, Labels::new(), state.evicted as f64);
    }
}

impl State {
    pub fn windows(&self) -> impl Iterator<Item = &Arc<Window>> {
        self.held.iter().chain(self.entries.iter().map(|entry| &entry.window))
    }

    fn in_snapshot(&self, window: &Window) -> bool {
        self.snapshots.iter().any(|kept| overlaps(window, kept.from, kept.until))
    }

    fn retire_oldest(&mut self) {
        if let Some(oldest) = self.entries.pop_front()
            && self.in_snapshot(&oldest.window)
        {
            self.held.push(oldest.window);
        }
    }

    /// Merges the oldest pair of neighbours that every cursor has passed, if they have much in common.
    fn merge_old(&mut self) -> bool {
        let cursors = self.cursors.iter().filter_map(Weak::upgrade);
        let unread = cursors.map(|place| place.lock().next).min().unwrap_or(u64::MAX);
        let mergeable = |&index: &usize| {
            let (older, newer) = (&self.entries[index], &self.entries[index + 1]);
            newer.sequence < unread
                && older.window.end == newer.window.start
                && older.window.length() + newer.window.length() <= MAX_MERGED_SPAN
                && !self.in_snapshot(&older.window)
                && !self.in_snapshot(&newer.window)
        };
        let Some(index) = (0..self.entries.len().saturating_sub(UNMERGED_WINDOWS + 1)).find(mergeable) else {
            return false;
        };
        let (older, newer) = (&self.entries[index].window, &self.entries[index + 1].window);
        let both = merge(older, newer);
        if (older.bytes() + newer.bytes()).saturating_sub(both.bytes()) < older.bytes().min(newer.bytes()) / 4
        {
            return false;
        }
        self.entries[index + 1].window = Arc::new(both);
        self.entries.remove(index);
        self.merged += 1;
        true
    }
}
