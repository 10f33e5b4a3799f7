//! The first thread: copies stacks and process records out of the rings. It waits for nothing else.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Weak, atomic::Ordering::Relaxed, mpsc::Sender},
};

use pilotlight_bpf::{
    process_log::Change,
    raw_sample::{RawSample, SampleQueue},
    realtime::Realtime,
    stack_ring::StackRing,
};

use super::{Mailbox, State, process_logs::ProcessLogs};
use crate::{
    host::Host,
    model::{SECOND, vitals},
};

/// A one-shot command's target may soon be gone, with the names of its generated code.
const ONE_SHOT_INTERVAL_MS: u16 = 25;
/// While the queue is full, stacks stay in the rings, where the kernel counts those that find no room.
const BEHIND_INTERVAL_MS: u16 = 5;
/// How often to look for CPUs that have come online, unless the sampler finds one first.
const FOLLOW_CPUS: u64 = 10 * SECOND;
/// About what a pass and a process record take.
const RECORD_BYTES: usize = 192;

pub(super) enum Request {
    /// Read a ring for as long as somebody holds the token.
    Read(StackRing, Weak<()>),
    Take(Vec<RawSample<'static>>),
    /// Drop this once the next pass has been unwound, and the kernel has its recipes.
    Confirm(Sender<()>),
    /// Open a CPU's log anew.
    Reopen(u32),
    Stop,
}

/// What one pass over the rings found.
pub(super) struct Pass {
    /// Every stack up to this time is in this pass or an earlier one.
    pub until: u64,
    pub changes: Vec<(u64, Change)>,
    /// In order of time.
    pub samples: Vec<RawSample<'static>>,
    /// Its part of [`State::raw_bytes`], without that of its samples.
    pub other_bytes: usize,
    /// Whether some CPU's processes went unseen before it.
    pub follows_gap: bool,
    pub is_last: bool,
    /// Those of [`Request::Confirm`].
    pub receipts: Vec<Sender<()>>,
}

pub(super) struct Drain {
    host: Host,
    state: Arc<State>,
    mailbox: Arc<Mailbox>,
    logs: ProcessLogs,
    rings: Vec<(StackRing, Weak<()>)>,
    submitted: VecDeque<RawSample<'static>>,
    receipts: Vec<Sender<()>>,
    follow_cpus_at: u64,
    has_gap: bool,
    stop_at: Option<u64>,
}

impl Drain {
    pub fn new(host: Host, state: Arc<State>, mailbox: Arc<Mailbox>) -> Self {
        let mut logs = ProcessLogs::default();
        logs.follow(&host, &mailbox.wakeups);
        state.process_log_failure.lock().clone_from(&logs.failure);
        Self {
            host,
            state,
            mailbox,
            logs,
            rings: Vec::new(),
            submitted: VecDeque::new(),
            receipts: Vec::new(),
            follow_cpus_at: 0,
            has_gap: false,
            stop_at: None,
        }
    }

    /// Works until it is told to stop, and says up to when it has taken the stacks.
    pub fn run(mut self, passes: &Sender<Pass>) -> u64 {
        let (mut is_behind, mut realtime) = (false, Realtime::take());
        loop {
            vitals::progress();
            realtime.account();
            let interval = if self.state.options.lock().settings.one_shot {
                ONE_SHOT_INTERVAL_MS
            } else {
                self.until_next_second()
            };
            self.mailbox.wakeups.wait(if is_behind { BEHIND_INTERVAL_MS } else { interval });
            // A ring that is given up before the pass begins has been written to for the last time.
            let given_up: Vec<_> = self.rings.iter().map(|(_, wanted)| wanted.strong_count() == 0).collect();
            self.take_requests();
            let now = self.stop_at.unwrap_or_else(|| self.host.clock.now());
            let pass = self.pass(now);
            is_behind = pass.as_ref().is_none_or(|pass| pass.until < now);
            let is_over = pass.is_some_and(|pass| pass.is_last | passes.send(pass).is_err());
            if is_over {
                return now;
            }
            let mut given_up = given_up.into_iter();
            self.rings.retain(|_| is_behind || given_up.next() != Some(true));
            if now >= self.follow_cpus_at {
                self.follow_cpus_at = now + FOLLOW_CPUS;
                self.follow_cpus();
            }
        }
    }

    /// In milliseconds. The collectors wake the machine then too. News and a ring that fills do not wait for it.
    fn until_next_second(&self) -> u16 {
        (SECOND - self.host.clock.now() % SECOND).div_ceil(1_000_000) as u16
    }

    fn follow_cpus(&mut self) {
        self.has_gap |= self.logs.follow(&self.host, &self.mailbox.wakeups);
        let before = mem::replace(&mut *self.state.process_log_failure.lock(), self.logs.failure.clone());
        if let (None, Some(failure)) = (before, &self.logs.failure) {
            tracing::warn!("{failure}");
        }
    }

    fn take_requests(&mut self) {
        for request in mem::take(&mut *self.mailbox.requests.lock()) {
            match request {
                Request::Read(ring, wanted) => {
                    self.mailbox.wakeups.watch(&ring);
                    self.rings.push((ring, wanted));
                }
                Request::Take(samples) => self.submitted.extend(samples),
                Request::Confirm(receipt) => self.receipts.push(receipt),
                Request::Reopen(cpu) => {
                    self.logs.close(cpu);
                    self.follow_cpus_at = 0;
                }
                Request::Stop => self.stop_at = Some(self.host.clock.now()),
            }
        }
    }

    /// `None` if the queue is full.
    fn pass(&mut self, now: u64) -> Option<Pass> {
        let share = self.state.options.lock().shares.raw_queue;
        let room = share.checked_sub(self.state.raw_bytes.load(Relaxed))?;
        let changes = self.logs.take();
        let rings = self.rings.iter_mut().map(|(ring, _)| ring as &mut dyn SampleQueue);
        let (samples, until) = take_in_order(rings.chain([&mut self.submitted as _]).collect(), now, room);
        let other_bytes = (1 + changes.len()) * RECORD_BYTES;
        self.state
            .raw_bytes
            .fetch_add(other_bytes + samples.iter().map(RawSample::bytes).sum::<usize>(), Relaxed);
        let (follows_gap, is_last) = (mem::take(&mut self.has_gap), self.stop_at == Some(until));
        let receipts = mem::take(&mut self.receipts);
        Some(Pass { until, changes, samples, other_bytes, follows_gap, is_last, receipts })
    }
}

/// Copies the samples up to `until` out of the queues, in order of time, and says up to when they are complete:
/// it stops after the one that fills `room`.
pub(super) fn take_in_order(
    mut queues: Vec<&mut (impl SampleQueue + ?Sized)>,
    until: u64,
    room: usize,
) -> (Vec<RawSample<'static>>, u64) {
    let (mut samples, mut bytes) = (Vec::new(), 0);
    loop {
        let heads = queues.iter_mut().filter_map(|queue| Some((queue.peek()?.origin.time, queue)));
        let Some((time, queue)) = heads.filter(|(time, _)| *time <= until).min_by_key(|(time, _)| *time)
        else {
            return (samples, until);
        };
        if bytes > room {
            return (samples, time - 1);
        }
        samples.extend(queue.peek().map(|sample| sample.to_owned()).inspect(|copy| bytes += copy.bytes()));
        queue.advance();
    }
}
