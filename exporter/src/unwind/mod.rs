//! Raw samples into addresses. Only small reads of files are needed, so this keeps up with the rings.

mod batch;
mod native;

use std::mem;

use pilotlight_bpf::{
    process_log::Change,
    raw_sample::{RawSample, SampleQueue},
};

pub use self::batch::{Batch, Truncation, Unwound};
use self::native::NativeUnwinder;
use crate::{
    config::plan::Shares,
    host::{Host, files::Owner, processes::Processes},
    symbols::{Address, KernelCode, cache::guarded},
};

/// Follows processes, and unwinds each sample with the mappings of its moment.
pub struct Unwinder {
    processes: Processes,
    native: NativeUnwinder,
}

impl Unwinder {
    /// An unwinder that knows no process yet.
    pub fn new(host: &Host) -> Self {
        Self { processes: Processes::new(host.clone()), native: NativeUnwinder::new(host.clone()) }
    }

    /// Unwinds every sample up to `until`, in order of time across the queues. `changes` must have
    /// been read after that moment, so that none that a sample needs is missing.
    pub fn take<'a, Q: SampleQueue + 'a>(
        &mut self,
        until: u64,
        mut changes: Vec<(u64, Change)>,
        queues: impl IntoIterator<Item = &'a mut Q>,
    ) -> Batch {
        let mut batch = Batch { until, ..Batch::default() };
        for (_, change) in &mut changes {
            match change {
                Change::KernelCode { address, size, name } => {
                    batch.kernel_code.push(KernelCode { address: *address, size: *size, name: name.take() });
                }
                Change::Lost(count) => batch.lost_records += *count,
                _ => {}
            }
        }
        self.processes.expect(changes);
        let mut queues: Vec<_> = queues.into_iter().collect();
        loop {
            let heads = queues.iter_mut().filter_map(|queue| Some((queue.peek()?.origin.time, queue)));
            let Some((_, queue)) = heads.filter(|(time, _)| *time <= until).min_by_key(|(time, _)| *time)
            else {
                break;
            };
            queue.peek().inspect(|sample| self.unwind(sample, &mut batch));
            queue.advance();
        }
        self.processes.advance_to(until);
        batch.unreadable_files = mem::take(&mut self.native.unreadable_files);
        batch
    }

    /// Forgets all mappings, because records of their changes are missing.
    pub fn invalidate_mappings(&mut self) {
        self.processes.invalidate_mappings();
    }

    /// Closes files, and keeps the caches within their shares.
    pub fn upkeep(&mut self, now: u64, shares: &Shares) {
        self.processes.sweep(now, shares.mappings);
        self.native.upkeep(now, shares.unwind_rules);
    }

    fn unwind(&mut self, sample: &RawSample<'_>, batch: &mut Batch) {
        let (origin, first) = (sample.origin, batch.frames.len());
        // A return address may belong to the next function; the byte before it is the call's.
        let kernel = sample.kernel.iter().enumerate().map(|(index, address)| {
            Address::Kernel(address.wrapping_sub((index > 0 || !sample.was_interrupted).into()))
        });
        batch.frames.extend(kernel);
        let (mut truncation, mut serial) = (sample.kernel_is_cut.then_some(Truncation::KernelDepth), 0);
        if let Some(stack) = sample.user.as_ref().filter(|_| truncation.is_none()) {
            self.processes.advance_to(origin.time);
            let process = self.processes.sampled(origin.pid, origin.tid, origin.time);
            let owner =
                Owner { tid: origin.tid, pid: origin.pid, parent: process.parent, cgroup: origin.cgroup };
            let user = batch.frames.len();
            let walk = || self.native.walk(stack, process, owner, origin.time, &mut batch.frames);
            (truncation, serial) =
                (guarded(walk).unwrap_or(Err(Truncation::BadUnwindData)).err(), process.serial);
            // The caller of execve has been unmapped, and the new program has yet to start.
            if truncation.is_some() && stack.in_exec {
                batch.frames.truncate(user);
                truncation = None;
            }
        }
        batch.stacks.push(Unwound { origin, process: serial, frames: first..batch.frames.len(), truncation });
    }
}
