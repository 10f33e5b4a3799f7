//! Queries on the history. They see the windows in memory and those in the data folder as one run.

use std::{sync::Arc, time::SystemTime};

use super::{
    History,
    history::overlaps,
    interner::Interner,
    store::{Archive, Lease, WindowFile},
    thin::Sum,
};
use crate::model::{Labels, Profile, ProfileBuilder, ProfileKind, Window};

/// How much of a stored window is read. One in memory always has everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Each profile has one sample without frames for each set of labels.
    Totals,
    /// The stacks of one kind, and no other profile.
    Stacks(ProfileKind),
    All,
}

#[derive(Clone)]
enum Piece {
    Held(Arc<Window>),
    Stored(WindowFile),
}

impl Piece {
    fn span(&self) -> (SystemTime, SystemTime) {
        match self {
            Self::Held(window) => (window.start, window.end),
            Self::Stored(file) => (file.start, file.end),
        }
    }
}

impl History {
    /// The windows that overlap a time range, the oldest first. Stored ones are read one at a time, and left out
    /// if they cannot be.
    pub fn scan(
        &self,
        from: SystemTime,
        until: SystemTime,
        detail: Detail,
    ) -> impl Iterator<Item = Arc<Window>> {
        let (pieces, lease) = self.pieces(from, until);
        pieces.into_iter().filter_map(move |piece| match piece {
            Piece::Held(window) => Some(window),
            Piece::Stored(file) => {
                self.load(lease.as_ref()?, file, detail, &mut Interner::default()).map(Arc::new)
            }
        })
    }

    /// The start and the end of each of those windows.
    pub fn spans(&self, from: SystemTime, until: SystemTime) -> Vec<(SystemTime, SystemTime)> {
        self.pieces(from, until).0.iter().map(Piece::span).collect()
    }

    /// The start of the oldest window and the end of the newest, those that snapshots hold in memory aside.
    pub fn reach(&self) -> Option<(SystemTime, SystemTime)> {
        let state = self.state.lock();
        let held = state.entries.front().zip(state.entries.back());
        let held = held.map(|(oldest, newest)| (oldest.window.start, newest.window.end));
        match (state.archive.as_ref().and_then(|archive| archive.reach()), held) {
            (Some((stored, _)), Some((from, until))) => Some((stored.min(from), until)),
            (stored, held) => held.or(stored),
        }
    }

    /// Why a part of a time range is left out of answers although it is stored.
    pub fn trouble(&self, from: SystemTime, until: SystemTime) -> Option<String> {
        let (pieces, archive) = self.pieces(from, until);
        archive?.trouble(from, until, pieces.iter().any(|piece| matches!(piece, Piece::Stored(_))))
    }

    /// One profile of the windows that overlap a time range, with the samples whose labels pass. What it takes from
    /// the disk is thinned to fit in `room` bytes.
    pub fn profile(
        &self,
        kind: ProfileKind,
        (from, until): (SystemTime, SystemTime),
        room: usize,
        keep: impl Fn(&Arc<Labels>) -> bool,
    ) -> Profile {
        let ((pieces, lease), mut interner) = (self.pieces(from, until), Interner::default());
        let (start, end) = pieces
            .first()
            .zip(pieces.last())
            .map_or((from, until), |(first, last)| (first.span().0, last.span().1));
        let (mut loaded, mut held, mut period) = (Sum::default(), ProfileBuilder::default(), 1);
        for piece in &pieces {
            match piece {
                Piece::Held(window) => {
                    let Some(profile) = window.profile(kind) else { continue };
                    period = profile.period;
                    profile
                        .samples
                        .iter()
                        .filter(|own| keep(&own.labels))
                        .for_each(|own| held.add(own.clone()));
                }
                Piece::Stored(file) => {
                    let window = lease
                        .as_ref()
                        .and_then(|own| self.load(own, *file, Detail::Stacks(kind), &mut interner));
                    for profile in window.into_iter().flat_map(|window| window.profiles) {
                        period = profile.period;
                        profile
                            .samples
                            .into_iter()
                            .filter(|own| keep(&own.labels))
                            .for_each(|own| loaded.add(own));
                    }
                    Sum::fit(&mut [&mut loaded], &mut interner, room);
                }
            }
        }
        let mut samples = held.into_samples();
        samples.extend(loaded.into_samples());
        Profile { kind, start, end, period, samples }
    }

    /// A stored window; `None` if it cannot be read, which the archive then reports.
    pub(super) fn load(
        &self,
        archive: &Archive,
        file: WindowFile,
        detail: Detail,
        interner: &mut Interner,
    ) -> Option<Window> {
        archive.load(file, &self.vocabulary(), detail, interner)
    }

    /// A window that is both in memory and stored comes from memory, unless it is in a thinned file that begins earlier.
    fn pieces(&self, from: SystemTime, until: SystemTime) -> (Vec<Piece>, Option<Lease>) {
        let state = self.state.lock();
        let held: Vec<_> = state.windows().filter(|window| overlaps(window, from, until)).cloned().collect();
        let lease = state.archive.as_ref().map(Archive::lease);
        drop(state);
        let mut stored = lease.iter().flat_map(|archive| archive.overlapping(from, until)).peekable();
        let (mut pieces, mut held_until, mut stored_until) =
            (Vec::new(), SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH);
        for window in held.into_iter().map(Some).chain([None]) {
            while let Some(file) =
                stored.next_if(|file| window.as_ref().is_none_or(|own| file.start < own.start))
            {
                if file.start >= held_until {
                    stored_until = file.end;
                    pieces.push(Piece::Stored(file));
                }
            }
            if let Some(window) =
                window.filter(|window| window.start >= stored_until || window.end <= held_until)
            {
                held_until = held_until.max(window.end);
                pieces.push(Piece::Held(window));
            }
        }
        drop(stored);
        (pieces, lease)
    }
}
