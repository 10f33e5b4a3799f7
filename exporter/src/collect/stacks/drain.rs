//! The first thread: empties the rings in order of time, and unwinds each stack where it lies.

use std::{
    io::PipeReader,
    mem,
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{SyncSender, TrySendError},
    },
};

use anyhow::Result;
use pilotlight_bpf::{Shared, process_log::Change, stack_ring::StackRing, wakeups::Wakeups};

use super::{Loss, SECOND, Settings, State, cpus::Cpus, now, raw::Batch, unwind::Unwinder};

/// The rings are emptied this often, or sooner when one begins to fill.
const INTERVAL_MS: u16 = 333;
const UPKEEP: u64 = SECOND;
pub(super) const MAX_BATCHES: usize = 256;
const MAX_KERNEL_CODE_CHANGES: usize = 4096;

pub(super) struct Drain {
    state: Arc<State>,
    cpus: Cpus,
    /// The ring for slow calls, drops and events, and then the samplers'.
    rings: Vec<StackRing>,
    unwinder: Unwinder,
    /// Changes that found the queue full, and go with the next batch.
    kernel_code: Vec<(u64, u64, Option<String>)>,
    queue_bytes: usize,
    wakeups: Wakeups,
}

impl Drain {
    pub fn open(bpf: &Shared, state: Arc<State>, settings: &Settings, stop: PipeReader) -> Result<Self> {
        let (cpus, mut rings) = Cpus::load(bpf, settings)?;
        rings.insert(0, bpf.stack_ring()?);
        let wakeups = Wakeups::new(stop)?;
        rings.iter().for_each(|ring| wakeups.watch(ring));
        let mut drain = Self {
            unwinder: Unwinder::new(state.clone(), settings.small_share()),
            kernel_code: Vec::new(),
            queue_bytes: settings.small_share(),
            state,
            cpus,
            rings,
            wakeups,
        };
        drain.follow_cpus(now())?;
        Ok(drain)
    }

    pub fn run(mut self, batches: &SyncSender<Batch>) {
        let mut upkeep_at = now() + UPKEEP;
        let mut failing = false;
        loop {
            let stopping = self.wakeups.wait(INTERVAL_MS);
            let batch = self.pass();
            let until = batch.until;
            if stopping {
                self.state.queued_bytes.fetch_add(batch.bytes(), Relaxed);
                let _ = batches.send(batch);
                return self.count_ring_losses();
            }
            self.send(batch, batches);
            if until >= upkeep_at {
                upkeep_at = until + UPKEEP * 9 / 10;
                self.count_ring_losses();
                self.unwinder.upkeep(until);
                let followed = self.follow_cpus(now());
                if let (Err(error), false) = (&followed, failing) {
                    tracing::warn!("{error:#}");
                }
                failing = followed.is_err();
            }
        }
    }

    /// Takes every record up to now. Process records are read first, so none that a stack needs is missing.
    fn pass(&mut self) -> Batch {
        let mut batch =
            Batch { until: now(), kernel_code: mem::take(&mut self.kernel_code), ..Batch::default() };
        let mut changes = Vec::new();
        for log in self.cpus.logs() {
            log.drain(|time, change| match change {
                Change::KernelCode { address, size, name } => batch.kernel_code.push((address, size, name)),
                Change::Lost(count) => {
                    self.state.lose(Loss::ProcessRecords, count);
                    changes.push((time, change));
                }
                _ => changes.push((time, change)),
            });
        }
        self.unwinder.processes.expect(changes);
        loop {
            let due = self.rings.iter_mut().filter_map(|ring| Some((ring.peek()?.time(), ring)));
            let Some((_, ring)) = due.filter(|(time, _)| *time <= batch.until).min_by_key(|(time, _)| *time)
            else {
                break;
            };
            if let Some(record) = ring.peek() {
                self.unwinder.unwind(&record, &mut batch);
            }
            ring.advance();
        }
        self.unwinder.processes.advance_to(batch.until);
        batch
    }

    fn send(&mut self, batch: Batch, batches: &SyncSender<Batch>) {
        let bytes = batch.bytes();
        let refused = if self.state.queued_bytes.fetch_add(bytes, Relaxed) > self.queue_bytes {
            Err(TrySendError::Full(batch))
        } else {
            batches.try_send(batch)
        };
        if let Err(TrySendError::Full(mut batch) | TrySendError::Disconnected(mut batch)) = refused {
            self.state.queued_bytes.fetch_sub(bytes, Relaxed);
            let samples = batch.stacks.iter().filter(|stack| stack.origin.source == 0).count();
            self.state.lose(Loss::SampleQueueFull, samples as u64);
            self.state.lose(Loss::StackQueueFull, (batch.stacks.len() - samples) as u64);
            self.kernel_code =
                batch.kernel_code.split_off(batch.kernel_code.len().saturating_sub(MAX_KERNEL_CODE_CHANGES));
        }
    }

    fn count_ring_losses(&self) {
        self.state.set_lost(Loss::StackRingFull, self.rings[0].lost());
        self.state.set_lost(Loss::SampleRingFull, self.rings[1..].iter().map(StackRing::lost).sum());
    }

    fn follow_cpus(&mut self, now: u64) -> Result<()> {
        let opened = self.cpus.follow(now);
        self.state.set_lost(Loss::SampleSkipped, self.cpus.skipped);
        if !matches!(opened, Ok(false)) {
            // What ran on a CPU before its records were opened went unseen.
            self.unwinder.processes.invalidate_mappings();
            self.cpus.logs().for_each(|log| self.wakeups.watch(log));
        }
        opened.map(drop)
    }
}
