//! The first thread: empties the rings, and unwinds each stack where it lies.

use std::{
    mem,
    sync::{
        Arc, Weak,
        atomic::Ordering::Relaxed,
        mpsc::{SyncSender, TrySendError},
    },
};

use pilotlight_bpf::stack_ring::StackRing;

use super::{Mailbox, State, Trigger, counts::Loss, process_logs::ProcessLogs};
use crate::{
    host::Host,
    model::SECOND,
    symbols::KernelCode,
    unwind::{Batch, Unwinder, Unwound},
};

/// The rings are emptied this often, or sooner when one begins to fill.
const INTERVAL_MS: u16 = 333;
/// With a pass on top of this, no file stays open for two seconds.
pub(super) const UPKEEP: u64 = SECOND * 8 / 5;
/// How often to look for CPUs that have come online, unless the sampler finds one first.
const FOLLOW_CPUS: u64 = 10 * SECOND;
pub(super) const MAX_BATCHES: usize = 256;
const MAX_KERNEL_CODE_CHANGES: usize = 4096;

pub(super) enum Request {
    /// Read a ring for as long as somebody holds the token.
    Read(StackRing, Weak<()>),
    /// Open a CPU's log anew.
    Reopen(u32),
    Stop,
}

pub(super) struct Drain {
    host: Host,
    state: Arc<State>,
    mailbox: Arc<Mailbox>,
    logs: ProcessLogs,
    rings: Vec<(StackRing, Weak<()>)>,
    unwinder: Unwinder,
    /// Changes that found the queue full, and go with the next batch.
    kernel_code: Vec<KernelCode>,
    follow_cpus_at: u64,
}

impl Drain {
    pub fn new(host: Host, state: Arc<State>, mailbox: Arc<Mailbox>) -> Self {
        let (mut logs, unwinder) = (ProcessLogs::default(), Unwinder::new(&host));
        logs.follow(&host, &mailbox.wakeups);
        state.process_log_failure.lock().clone_from(&logs.failure);
        Self {
            host,
            state,
            mailbox,
            logs,
            rings: Vec::new(),
            unwinder,
            kernel_code: Vec::new(),
            follow_cpus_at: 0,
        }
    }

    /// Works until it is told to stop, and says up to when it has taken the stacks.
    pub fn run(mut self, batches: &SyncSender<Batch>) -> u64 {
        let mut upkeep_at = 0;
        loop {
            self.mailbox.wakeups.wait(INTERVAL_MS);
            // A ring that is given up before the pass begins has been written to for the last time.
            let given_up: Vec<_> = self.rings.iter().map(|(_, wanted)| wanted.strong_count() == 0).collect();
            let stopping = self.take_requests();
            let until = self.host.clock.now();
            let batch = self.pass(until);
            if stopping {
                self.state.queued_bytes.fetch_add(batch.bytes(), Relaxed);
                let _ = batches.send(batch);
                return until;
            }
            let shares = self.state.options.lock().shares;
            self.send(batch, batches, shares.queue);
            let mut given_up = given_up.into_iter();
            self.rings.retain(|_| given_up.next() != Some(true));
            if until >= upkeep_at {
                upkeep_at = until + UPKEEP;
                self.unwinder.upkeep(until, &shares);
            }
            if until >= self.follow_cpus_at {
                self.follow_cpus_at = until + FOLLOW_CPUS;
                self.follow_cpus();
            }
        }
    }

    fn follow_cpus(&mut self) {
        if self.logs.follow(&self.host, &self.mailbox.wakeups) {
            // What ran on a CPU before its records were opened went unseen.
            self.unwinder.invalidate_mappings();
        }
        let before = mem::replace(&mut *self.state.process_log_failure.lock(), self.logs.failure.clone());
        if let (None, Some(failure)) = (before, &self.logs.failure) {
            tracing::warn!("{failure}");
        }
    }

    /// True if one was to stop.
    fn take_requests(&mut self) -> bool {
        let mut stopping = false;
        for request in mem::take(&mut *self.mailbox.requests.lock()) {
            match request {
                Request::Read(ring, wanted) => {
                    self.mailbox.wakeups.watch(&ring);
                    self.rings.push((ring, wanted));
                }
                Request::Reopen(cpu) => {
                    self.logs.close(cpu);
                    self.follow_cpus_at = 0;
                }
                Request::Stop => stopping = true,
            }
        }
        stopping
    }

    fn pass(&mut self, until: u64) -> Batch {
        let mut batch =
            self.unwinder.take(until, self.logs.take(), self.rings.iter_mut().map(|(ring, _)| ring));
        batch.kernel_code.splice(..0, self.kernel_code.drain(..));
        self.state.counts.lose(Loss::ProcessRecords, batch.lost_records);
        self.state.counts.lose(Loss::FileUnreadable, batch.unreadable_files);
        batch
    }

    fn send(&mut self, batch: Batch, batches: &SyncSender<Batch>, most_bytes: usize) {
        let (state, bytes) = (&self.state, batch.bytes());
        let sent = if state.queued_bytes.fetch_add(bytes, Relaxed) > most_bytes {
            Err(TrySendError::Full(batch))
        } else {
            batches.try_send(batch)
        };
        if let Err(TrySendError::Full(mut batch) | TrySendError::Disconnected(mut batch)) = sent {
            state.queued_bytes.fetch_sub(bytes, Relaxed);
            let is_sample = |stack: &&Unwound| {
                let source = state.sources.get(stack.origin.source);
                source.is_some_and(|source| matches!(source.trigger, Trigger::Timer(_)))
            };
            let samples = batch.stacks.iter().filter(is_sample).count();
            state.counts.lose(Loss::SampleQueueFull, samples as u64);
            state.counts.lose(Loss::StackQueueFull, (batch.stacks.len() - samples) as u64);
            self.kernel_code =
                batch.kernel_code.split_off(batch.kernel_code.len().saturating_sub(MAX_KERNEL_CODE_CHANGES));
        }
    }
}
