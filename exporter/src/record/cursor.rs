//! A reader's place in the history.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use super::{
    Detail, History,
    interner::Interner,
    store::{Archive, WindowFile},
};
use crate::model::Window;

/// A place in the history. Windows in memory that it has yet to read are never merged.
pub struct Cursor {
    pub(super) history: Arc<History>,
    pub(super) place: Arc<Mutex<Place>>,
}

pub(super) struct Place {
    /// A sink's. It also reads the windows that only the data folder has, and goes on after a restart.
    pub name: Option<&'static str>,
    /// The number of the next window of this run.
    pub next: u64,
    /// The end of the last window that it has passed.
    pub passed: SystemTime,
    /// The window that it was given last, and has not passed.
    pub given: Option<(SystemTime, SystemTime)>,
    pub is_given_earlier_run: bool,
    pub missed: u64,
}

enum Next {
    Held(Arc<Window>),
    Stored(Arc<Archive>, WindowFile),
}

impl Cursor {
    /// The oldest window that has not been passed, if there is one now. It may wait for the disk.
    pub fn peek(&self) -> Option<Arc<Window>> {
        loop {
            let (archive, file) = match self.find()? {
                Next::Held(window) => return Some(window),
                Next::Stored(archive, file) => (archive, file),
            };
            // One that has been thinned may hold windows that were sent already.
            let whole = (file.windows == 1)
                .then(|| self.history.load(&archive, file, Detail::All, &mut Interner::default()));
            match whole.flatten() {
                Some(window) => return Some(Arc::new(window)),
                None => self.pass(file.windows.into(), true),
            }
        }
    }

    /// Whether [`Self::peek`] would go to the disk.
    pub fn is_on_disk(&self) -> bool {
        matches!(self.find(), Some(Next::Stored(..)))
    }

    /// Whether this window is still the next. If not, it has been evicted and counted.
    pub fn is_at(&self, window: &Window) -> bool {
        self.find().is_some() && self.place.lock().given == Some((window.start, window.end))
    }

    /// Waits until there is a window that has not been passed.
    pub async fn wait(&self) {
        let mut pushed = self.history.pushed.subscribe();
        while self.find().is_none() {
            // The sender lives in `self.history`, so this cannot fail.
            let _ = pushed.changed().await;
        }
    }

    /// The same for a thread. It gives up after `patience` or at any other change, and does not begin if it `is_over`.
    pub fn wait_unless(&self, is_over: impl FnOnce() -> bool, patience: Duration) {
        let seen = self.history.changes();
        if self.find().is_none() && !is_over() {
            self.history.wait_for_change(seen, patience);
        }
    }

    /// Passes the window that `peek` gave last.
    pub fn advance(&self) {
        self.pass(1, false);
        if self.place.lock().name.is_some() {
            self.history.announce_change();
        }
    }

    /// Windows that were evicted or thinned before this cursor reached them; counted at `peek`.
    pub fn missed(&self) -> u64 {
        self.place.lock().missed
    }

    /// Windows that it has yet to pass.
    pub fn behind(&self) -> u64 {
        let (state, place) = (self.history.state.lock(), self.place.lock());
        let archive = state.archive.as_ref().filter(|_| place.name.is_some());
        let earlier =
            archive.map(|archive| archive.within(place.passed, self.history.began)).unwrap_or_default();
        state.next_sequence.saturating_sub(place.next)
            + earlier.iter().filter(|file| file.windows == 1).count() as u64
    }

    fn pass(&self, windows: u64, are_missed: bool) {
        let place = &mut *self.place.lock();
        place.passed = place.given.take().map_or(place.passed, |(_, end)| end);
        place.next += if std::mem::take(&mut place.is_given_earlier_run) { 0 } else { windows };
        place.missed += if are_missed { windows } else { 0 };
    }

    fn find(&self) -> Option<Next> {
        let (state, place) = (self.history.state.lock(), &mut *self.place.lock());
        let held = state.entries.iter().find(|entry| entry.sequence >= place.next);
        let has_gap = held.is_some_and(|entry| entry.sequence > place.next);
        let before = held.filter(|_| has_gap).map_or(self.history.began, |entry| entry.window.start);
        if let Some(archive) =
            state.archive.as_ref().filter(|_| place.name.is_some() && (has_gap || place.next == 0))
            && let Some(&file) = archive.within(place.passed, before).first()
        {
            (place.given, place.is_given_earlier_run) =
                (Some((file.start, file.end)), file.end <= self.history.began);
            return Some(Next::Stored(archive.clone(), file));
        }
        let entry = held?;
        place.is_given_earlier_run = false;
        place.missed += entry.sequence - place.next;
        (place.next, place.given) = (entry.sequence, Some((entry.window.start, entry.window.end)));
        Some(Next::Held(entry.window.clone()))
    }
}
