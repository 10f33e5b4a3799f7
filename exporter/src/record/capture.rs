//! Requests for the stacks between two moments, whatever the windows.

use std::{ops::Range, time::Duration};

use tokio::sync::oneshot;

use super::{
    memory::LABEL_SET_BYTES,
    tally::{Entry, Tally},
};
use crate::model::{Clock, Counted, CountedTable, Profile, ProfileKind, SECOND, Sample};

/// How long a capture waits for the last counts.
const PATIENCE: u64 = 3 * SECOND;

pub(super) struct Capture {
    span: Range<u64>,
    tally: Tally,
    /// `None` unless its kind is counted apart from its stacks.
    counts: Option<Counts>,
    reply: oneshot::Sender<Profile>,
}

/// What the readings that began within a capture's span have counted.
#[derive(Default)]
struct Counts {
    counted: CountedTable,
    /// When the latest was taken.
    until: u64,
    has_asked_for_last: bool,
}

impl Capture {
    pub fn new(kind: ProfileKind, span: Range<u64>, is_counted: bool) -> (Self, oneshot::Receiver<Profile>) {
        let (reply, receiver) = oneshot::channel();
        (Self { span, tally: Tally::new(kind), counts: is_counted.then(Counts::default), reply }, receiver)
    }

    pub fn kind(&self) -> ProfileKind {
        self.tally.kind
    }

    /// Offers what was counted between two readings.
    pub fn offer_counted(&mut self, kind: ProfileKind, between: &Range<u64>, counted: &[Counted]) {
        let is_wanted = kind == self.tally.kind && self.span.contains(&between.start);
        if let Some(counts) = self.counts.as_mut().filter(|_| is_wanted) {
            counts.until = between.end;
            counted.iter().for_each(|new| counts.counted.add(new.clone()));
        }
    }

    /// True once, when its time is up and a reading is missing.
    pub fn asks_for_reading(&mut self, now: u64) -> bool {
        self.awaits_counts(now)
            && self.counts.as_mut().is_some_and(|own| !std::mem::replace(&mut own.has_asked_for_last, true))
    }

    fn awaits_counts(&self, now: u64) -> bool {
        let end = self.span.end;
        (end..end.saturating_add(PATIENCE)).contains(&now)
            && self.counts.as_ref().is_some_and(|own| own.until < end)
    }

    pub fn counted(&self) -> impl Iterator<Item = &Counted> {
        self.counts.iter().flat_map(|counts| counts.counted.iter())
    }

    pub fn offer(&mut self, entry: &Entry) {
        if entry.kind == self.tally.kind {
            self.tally.add(entry, &self.span);
        }
    }

    pub fn bytes(&self) -> usize {
        self.tally.bytes() + self.counted().count() * LABEL_SET_BYTES
    }

    /// Whether all its stacks are in, or nobody waits for them any more.
    pub fn is_over(&self, now: u64) -> bool {
        (self.span.end <= now && !self.awaits_counts(now)) || self.reply.is_closed()
    }

    pub fn finish(self, counted: Vec<Sample>, now: u64, clock: &dyn Clock) {
        let until = self.span.end.min(now);
        let end = clock.wall_at(until);
        let start = end - Duration::from_nanos(until.saturating_sub(self.span.start));
        let mut profile = self.tally.finish(start, end);
        profile.samples.extend(counted);
        let _ = self.reply.send(profile);
    }
}
