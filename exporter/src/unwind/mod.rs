//! Raw samples into addresses. Only small reads of files are needed, so this keeps up with the rings.

mod batch;
mod memory;
mod native;
mod place;
mod runtimes;

use std::{mem, sync::Arc};

use pilotlight_bpf::{process_log::Change, raw_sample::RawSample};

pub use self::{
    batch::{Batch, Truncation, Unwound},
    runtimes::{Folding, Found, Offer, survey},
};
use self::{native::NativeUnwinder, place::Subject, runtimes::Runtimes};
use crate::{
    config::{cpu::Cpu, plan::Shares},
    files::runs_short,
    host::{Host, files::Owner, processes::Processes},
    model::Frames,
    symbols::{Address, KernelCode, cache::guarded},
};

/// Follows processes, and unwinds each sample with the mappings of its moment.
pub struct Unwinder {
    processes: Processes,
    native: NativeUnwinder,
    runtimes: Runtimes,
    shares: Shares,
}

impl Unwinder {
    /// An unwinder that knows no process yet, and no runtime before it is configured.
    pub fn new(host: &Host, frames: Arc<Frames>, shares: Shares) -> Self {
        let (processes, native) = (Processes::new(host.clone()), NativeUnwinder::new(host.clone(), &shares));
        Self { processes, native, runtimes: Runtimes::new(host.clone(), frames), shares }
    }

    /// Says whether the runtimes are others than before, so that the kernel's recipes are out of date.
    pub fn configure(&mut self, cpu: &Cpu) -> bool {
        self.runtimes.configure(&cpu.runtimes, cpu.dispatch_frames)
    }

    /// Unwinds all `samples` up to `until`, which are in order of time. `changes` must have been read after
    /// that moment, so that none that a sample needs is missing.
    pub fn take<'a>(
        &mut self,
        until: u64,
        mut changes: Vec<(u64, Change)>,
        samples: impl IntoIterator<Item = RawSample<'a>>,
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
        for sample in samples {
            self.unwind(&sample, &mut batch);
            if self.native.is_crowded()
                || self.runtimes.bytes() > self.shares.symbols / 2
                || self.processes.is_crowded(self.shares.mappings)
            {
                self.upkeep(sample.origin.time, self.shares);
            }
        }
        self.processes.advance_to(until);
        self.runtimes.end_batch();
        batch.runtime_bytes = self.runtimes.bytes();
        batch.unreadable_files += mem::take(&mut self.native.unreadable_files);
        batch
    }

    /// Reads a process's mappings unless they are known, and keeps them as if it had been sampled `now`.
    pub fn learn_mappings(&mut self, pid: u32, now: u64) {
        self.processes.sampled(pid, pid, now);
    }

    /// Forgets all mappings, because records of their changes are missing.
    pub fn invalidate_mappings(&mut self) {
        self.processes.invalidate_mappings();
    }

    /// Closes files, and keeps the caches within their shares.
    pub fn upkeep(&mut self, now: u64, shares: Shares) {
        self.shares = shares;
        self.processes.sweep(now, shares.mappings);
        self.runtimes.upkeep(now, &self.processes, shares.symbols / 8 * 3);
        self.native.upkeep(now, &shares);
    }

    fn unwind(&mut self, sample: &RawSample<'_>, batch: &mut Batch) {
        let (origin, first) = (sample.origin, batch.frames.len());
        // A return address may belong to the next function; the byte before it is the call's.
        let kernel = sample.kernel.iter().enumerate().map(|(index, address)| {
            Address::Kernel(address.wrapping_sub((index > 0 || !sample.was_interrupted).into()))
        });
        batch.frames.extend(kernel);
        let (mut truncation, mut serial) = (sample.kernel_is_cut.then_some(Truncation::KernelDepth), 0);
        let mut folding = None;
        if let Some(stack) = sample.user.as_ref().filter(|_| truncation.is_none()) {
            self.processes.advance_to(origin.time);
            let (process, lacks_mappings) =
                runs_short(|| self.processes.sampled(origin.pid, origin.tid, origin.time));
            batch.unreadable_files += u64::from(lacks_mappings);
            let owner =
                Owner { tid: origin.tid, pid: origin.pid, parent: process.parent, cgroup: origin.cgroup };
            let user = batch.frames.len();
            let subject = Subject { stack, process, owner, now: origin.time };
            let unnamed = batch.unnamed_functions;
            let walked = guarded(|| self.runtimes.walk(&mut self.native, &subject, batch));
            if sample.is_introduction() {
                batch.unnamed_functions = unnamed;
                return batch.frames.truncate(first);
            }
            let (folds, result) = walked.unwrap_or((None, Err(Truncation::BadUnwindData)));
            (folding, truncation, serial) = (folds, result.err(), process.serial);
            // The caller of execve has been unmapped, and the new program has yet to start.
            if truncation.is_some() && stack.in_exec {
                batch.frames.truncate(user);
                truncation = None;
            }
        }
        batch.stacks.push(Unwound {
            origin,
            process: serial,
            frames: first..batch.frames.len(),
            truncation,
            folding,
        });
    }
}
