//! Profiles that are still being filled.

use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;

use super::{slow::SlowCalls, wall_time};
use crate::model::{Profile, ProfileBuilder, ProfileKind, Sample, Stack};

/// The stacks of one kind so far.
pub(super) struct Tally {
    kind: ProfileKind,
    plain: ProfileBuilder,
    slow: SlowCalls,
}

impl Tally {
    pub fn new(kind: ProfileKind) -> Self {
        Self { kind, plain: ProfileBuilder::default(), slow: SlowCalls::default() }
    }

    /// `inside` holds the CPU samples within a slow call.
    pub fn add(&mut self, sample: &Sample, inside: &[Stack]) {
        match self.kind {
            ProfileKind::Slow => self.slow.add(sample, inside),
            _ => self.plain.add(sample.clone()),
        }
    }

    /// About the memory that this takes, with a table's spare room.
    pub fn bytes(&self) -> usize {
        (self.plain.len() + 2 * self.slow.len()) * 2 * size_of::<Sample>()
    }

    /// `cpu_period` is the nanoseconds between CPU samples.
    pub fn finish(self, start: SystemTime, end: SystemTime, cpu_period: u64) -> Profile {
        let samples = match self.kind {
            ProfileKind::Slow => self.slow.into_samples(cpu_period),
            _ => self.plain.into_samples(),
        };
        Profile {
            kind: self.kind,
            start,
            end,
            period: if self.kind == ProfileKind::Cpu { cpu_period } else { 1 },
            samples,
        }
    }
}

/// A request for the stacks between two moments.
pub(super) struct Capture {
    from: u64,
    until: u64,
    tally: Tally,
    reply: oneshot::Sender<Profile>,
}

impl Capture {
    pub fn new(kind: ProfileKind, from: u64, duration: Duration) -> (Self, oneshot::Receiver<Profile>) {
        let (reply, receiver) = oneshot::channel();
        (
            Self {
                from,
                until: from.saturating_add(duration.as_nanos() as u64),
                tally: Tally::new(kind),
                reply,
            },
            receiver,
        )
    }

    pub fn offer(&mut self, kind: ProfileKind, time: u64, sample: &Sample, inside: &[Stack]) {
        if kind == self.tally.kind && (self.from..self.until).contains(&time) {
            self.tally.add(sample, inside);
        }
    }

    pub fn bytes(&self) -> usize {
        self.tally.bytes()
    }

    /// Whether all its stacks are in, or nobody waits for them any more.
    pub fn is_over(&self, now: u64) -> bool {
        self.until <= now || self.reply.is_closed()
    }

    pub fn finish(self, now: u64, cpu_period: u64) {
        let end = wall_time(self.until.min(now));
        let start = end - Duration::from_nanos(self.until.min(now).saturating_sub(self.from));
        let _ = self.reply.send(self.tally.finish(start, end, cpu_period));
    }
}
