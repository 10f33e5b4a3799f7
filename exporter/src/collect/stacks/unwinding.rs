//! The second thread: unwinds each stack, which takes small reads of the files that it passes through.

use std::{
    iter,
    sync::{
        Arc,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, SyncSender, TrySendError},
    },
};

use pilotlight_bpf::{realtime::Realtime, recipe::Recipes};

use super::{State, Trigger, counts::Loss, drain::Pass};
use crate::{
    model::{SECOND, vitals},
    symbols::KernelCode,
    unwind::{Batch, Offer, Unwinder, Unwound},
};

pub(super) const MAX_BATCHES: usize = 256;
/// The mappings of this many processes are read ahead between two passes. Each takes up to a millisecond.
const PROCESSES_OF_A_PASS: usize = 128;
const MAX_KERNEL_CODE_CHANGES: usize = 4096;

/// There is a pass at each whole second, so no file stays open for two.
pub(super) fn next_upkeep(now: u64) -> u64 {
    now - now % SECOND + 2 * SECOND
}

/// Works until the last pass.
pub(super) fn run(
    mut unwinder: Unwinder,
    mut recipes: Recipes,
    state: &Arc<State>,
    passes: &Receiver<Pass>,
    batches: &SyncSender<Batch>,
) {
    let shares = || state.options.lock().shares;
    let (mut kernel_code, mut upkeep_at) = (Vec::new(), 0);
    let mut realtime = Realtime::take();
    while let Ok(first) = passes.recv() {
        vitals::progress();
        realtime.account();
        // All that is known of later execs keeps a sample from being given the next program's mappings.
        let pass = passes.try_iter().fold(first, join);
        if pass.follows_gap {
            unwinder.invalidate_mappings();
        }
        let settings = state.options.lock().settings.clone();
        if unwinder.configure(&settings.config.cpu) {
            state.runtimes.lock().clear();
            recipes.clear().unwrap_or_else(|error| tracing::warn!("cannot apply cpu.runtimes: {error:#}"));
        }
        let samples = pass.samples.into_iter().inspect(|sample| {
            state.raw_bytes.fetch_sub(sample.bytes(), Relaxed);
            realtime.account();
        });
        let mut batch = unwinder.take(pass.until, pass.changes, samples);
        state.raw_bytes.fetch_sub(pass.other_bytes, Relaxed);
        report_runtimes(state, &mut recipes, &mut batch);
        drop(pass.receipts);
        for pid in iter::from_fn(|| state.to_learn.lock().pop_last()).take(PROCESSES_OF_A_PASS) {
            unwinder.learn_mappings(pid, pass.until);
            realtime.account();
        }
        batch.kernel_code.splice(..0, kernel_code);
        state.counts.lose(Loss::ProcessRecords, batch.lost_records);
        state.counts.lose(Loss::FileUnreadable, batch.unreadable_files);
        if pass.is_last {
            state.queued_bytes.fetch_add(batch.bytes(), Relaxed);
            let _ = batches.send(batch);
            return;
        }
        kernel_code = send(state, batch, batches, shares().queue);
        if pass.until >= upkeep_at {
            upkeep_at = next_upkeep(pass.until);
            unwinder.upkeep(pass.until, shares());
        }
    }
}

fn report_runtimes(state: &State, recipes: &mut Recipes, batch: &mut Batch) {
    for Offer { task, is_for_all, recipe } in batch.recipes.drain(..) {
        // It is offered again with the next sample.
        recipes
            .put(&task, is_for_all, &recipe)
            .unwrap_or_else(|error| tracing::debug!("cannot store a recipe: {error:#}"));
    }
    batch.runtimes.iter().filter(|found| !found.supported).for_each(|found| tracing::warn!("{found}"));
    state.runtimes.lock().append(&mut batch.runtimes);
    state.counts.lose(Loss::FunctionUnnamed, batch.unnamed_functions);
}

fn join(mut earlier: Pass, later: Pass) -> Pass {
    earlier.changes.extend(later.changes);
    earlier.samples.extend(later.samples);
    earlier.receipts.extend(later.receipts);
    earlier.other_bytes += later.other_bytes;
    earlier.follows_gap |= later.follows_gap;
    Pass { until: later.until, is_last: later.is_last, ..earlier }
}

/// If the queue is full, counts the stacks as lost, and returns the changes that are to go with the next batch.
fn send(state: &State, batch: Batch, batches: &SyncSender<Batch>, most_bytes: usize) -> Vec<KernelCode> {
    let bytes = batch.bytes();
    let sent = if state.queued_bytes.fetch_add(bytes, Relaxed) > most_bytes {
        Err(TrySendError::Full(batch))
    } else {
        batches.try_send(batch)
    };
    let Err(TrySendError::Full(mut batch) | TrySendError::Disconnected(mut batch)) = sent else {
        return Vec::new();
    };
    state.queued_bytes.fetch_sub(bytes, Relaxed);
    let is_sample = |stack: &&Unwound| {
        let source = state.sources.get(stack.origin.source);
        source.is_some_and(|source| matches!(source.trigger, Trigger::Timer(_)))
    };
    let samples = batch.stacks.iter().filter(is_sample).count();
    state.counts.lose(Loss::SampleQueueFull, samples as u64);
    state.counts.lose(Loss::StackQueueFull, (batch.stacks.len() - samples) as u64);
    batch.kernel_code.split_off(batch.kernel_code.len().saturating_sub(MAX_KERNEL_CODE_CHANGES))
}
