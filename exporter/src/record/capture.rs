//! Requests for the stacks between two moments, whatever the windows.

use std::{ops::Range, time::Duration};

use tokio::sync::oneshot;

use super::tally::{Entry, Tally};
use crate::model::{Clock, Profile, ProfileKind};

pub(super) struct Capture {
    span: Range<u64>,
    tally: Tally,
    reply: oneshot::Sender<Profile>,
}

impl Capture {
    pub fn new(kind: ProfileKind, from: u64, duration: Duration) -> (Self, oneshot::Receiver<Profile>) {
        let (reply, receiver) = oneshot::channel();
        let span = from..from.saturating_add(duration.as_nanos() as u64);
        (Self { span, tally: Tally::new(kind), reply }, receiver)
    }

    pub fn offer(&mut self, entry: &Entry) {
        if self.span.contains(&entry.time) && entry.kind == self.tally.kind {
            self.tally.add(entry);
        }
    }

    pub fn bytes(&self) -> usize {
        self.tally.bytes()
    }

    /// Whether all its stacks are in, or nobody waits for them any more.
    pub fn is_over(&self, now: u64) -> bool {
        self.span.end <= now || self.reply.is_closed()
    }

    pub fn finish(self, now: u64, clock: &dyn Clock) {
        let until = self.span.end.min(now);
        let end = clock.wall_at(until);
        let start = end - Duration::from_nanos(until.saturating_sub(self.span.start));
        let _ = self.reply.send(self.tally.finish(start, end));
    }
}
