//! The bounded run of recent windows, and queries on it.

#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::merge::{merge, sum};
use crate::model::{Labels, Metrics, Profile, ProfileKind, Window};

/// A merged window spans no more than this, so that old time ranges can still be told apart.
const MAX_MERGED_SPAN: Duration = Duration::from_secs(300);
/// The newest windows are never merged.
const UNMERGED_WINDOWS: usize = 6;

/// Windows, the oldest first.
pub struct History {
    state: Mutex<State>,
    pushed: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    span: Duration,
    kinds: Vec<ProfileKind>,
    counters: Vec<&'static str>,
    entries: VecDeque<Entry>,
    next_sequence: u64,
    cursors: Vec<Weak<AtomicU64>>,
    snapshots: VecDeque<Snapshot>,
    /// Windows past their time that a snapshot holds.
    held: Vec<Arc<Window>>,
    evicted: u64,
    merged: u64,
}

struct Entry {
    /// The number of the last window in it.
    sequence: u64,
    window: Arc<Window>,
}

/// A stretch of time whose windows are kept from eviction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// The name of the `events` entry that took it.
    pub name: String,
    /// When the event matched.
    pub at: SystemTime,
    pub from: SystemTime,
    pub until: SystemTime,
}

/// A sink's place in the history. Windows that it has yet to read are never merged.
pub struct Cursor {
    history: Arc<History>,
    next: Arc<AtomicU64>,
    missed: AtomicU64,
}

fn overlaps(window: &Window, from: SystemTime, until: SystemTime) -> bool {
    window.start < until && window.end > from
}

impl History {
    /// An empty history that keeps windows for `span`.
    pub fn new(span: Duration) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { span, ..State::default() }),
            pushed: watch::Sender::new(0),
        })
    }

    /// Changes how long windows are kept, from the next one on.
    pub fn set_span(&self, span: Duration) {
        self.state.lock().span = span;
    }

    /// Declares a kind of profile that windows may hold.
    pub fn register(&self, kind: ProfileKind) {
        let kinds = &mut self.state.lock().kinds;
        kinds.extend((!kinds.contains(&kind)).then_some(kind));
    }

    /// The kinds of profile, in the order in which they were declared.
    pub fn kinds(&self) -> Vec<ProfileKind> {
        self.state.lock().kinds.clone()
    }

    /// Declares counters whose increases windows may hold.
    pub fn register_counters(&self, names: &[&'static str]) {
        self.state.lock().counters.extend(names);
    }

    /// The counters that were declared.
    pub fn counters(&self) -> Vec<&'static str> {
        self.state.lock().counters.clone()
    }

    /// Adds the newest window, and forgets those past their time.
    pub fn push(&self, window: Window) {
        let mut state = self.state.lock();
        let sequence = state.next_sequence;
        state.next_sequence += 1;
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

    /// The windows that overlap a time range, the oldest first.
    pub fn windows(&self, from: SystemTime, until: SystemTime) -> Vec<Arc<Window>> {
        self.state.lock().windows().filter(|window| overlaps(window, from, until)).cloned().collect()
    }

    /// The start of the oldest window and the end of the newest, those that snapshots hold aside.
    pub fn reach(&self) -> Option<(SystemTime, SystemTime)> {
        let state = self.state.lock();
        Some((state.entries.front()?.window.start, state.entries.back()?.window.end))
    }

    /// One profile of the windows that overlap a time range, with the samples whose labels pass.
    pub fn profile(
        &self,
        kind: ProfileKind,
        from: SystemTime,
        until: SystemTime,
        keep: impl Fn(&Labels) -> bool,
    ) -> Profile {
        let windows = self.windows(from, until);
        let (start, end) = match (windows.first(), windows.last()) {
            (Some(first), Some(last)) => (first.start, last.end),
            _ => (from, until),
        };
        Profile { start, end, ..sum(kind, windows.iter().map(|window| &**window), keep) }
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
        let mut state = self.state.lock();
        let next = Arc::new(AtomicU64::new(state.next_sequence));
        state.cursors.retain(|cursor| cursor.strong_count() > 0);
        state.cursors.push(Arc::downgrade(&next));
        Cursor { history: self.clone(), next, missed: AtomicU64::new(0) }
    }

    /// Reports how far back the history reaches, and what the memory limit has cost it.
    pub fn metrics(&self, out: &mut Metrics) {
        let state = self.state.lock();
        let kept: Duration = state.entries.iter().map(|entry| entry.window.length()).sum();
        out.gauge(
            "pilotlight_history_seconds",
            "How far back the history of stacks reaches.",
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
    fn windows(&self) -> impl Iterator<Item = &Arc<Window>> {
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
        let unread = cursors.map(|next| next.load(Relaxed)).min().unwrap_or(u64::MAX);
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

impl Cursor {
    /// The oldest window that has not been passed, if there is one now.
    pub fn peek(&self) -> Option<Arc<Window>> {
        let state = self.history.state.lock();
        let entry = self.catch_up(&state)?;
        Some(entry.window.clone())
    }

    /// Waits for the oldest window that has not been passed.
    pub async fn wait(&self) -> Arc<Window> {
        let mut pushed = self.history.pushed.subscribe();
        loop {
            if let Some(window) = self.peek() {
                return window;
            }
            // The sender lives in `self.history`, so this cannot fail.
            let _ = pushed.changed().await;
        }
    }

    /// Passes the window that `peek` or `wait` gave last.
    pub fn advance(&self) {
        self.next.fetch_add(1, Relaxed);
    }

    /// Windows that were evicted before this cursor reached them; counted at `peek` and `wait`.
    pub fn missed(&self) -> u64 {
        self.missed.load(Relaxed)
    }

    /// Windows pushed and not yet passed.
    pub fn behind(&self) -> u64 {
        self.history.state.lock().next_sequence.saturating_sub(self.next.load(Relaxed))
    }

    fn catch_up<'a>(&self, state: &'a State) -> Option<&'a Entry> {
        let next = self.next.load(Relaxed);
        let entry = state.entries.iter().find(|entry| entry.sequence >= next)?;
        self.missed.fetch_add(entry.sequence - next, Relaxed);
        self.next.store(entry.sequence, Relaxed);
        Some(entry)
    }
}
