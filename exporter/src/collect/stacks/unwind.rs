//! Walks a copied user stack from the leaf to the thread's root.

use std::sync::Arc;

use pilotlight_bpf::stack_ring::StackRecord;

use super::{
    Loss, State,
    cache::{Cache, guarded},
    raw::{Batch, RawFrame, RawStack},
};
use crate::{
    binary::unwind::{
        Memory, Registers, Rule, Site, Step, UnwindTable,
        x86::{IP, SP},
    },
    host::{
        files::{Binary, Files, MappedFile, Owner},
        processes::{Process, Processes},
    },
};

/// Pyroscope keeps no more either.
const MAX_FRAMES: usize = 1000;
/// Start-up code that never returns and has no unwind data, as musl's, leaves no more than this
/// between its frame and the top of the stack.
const ROOT_FRAME_BYTES: u64 = 128;

impl Memory for StackRecord<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        self.user_word(address)
    }
}

pub(super) struct Unwinder {
    pub processes: Processes,
    walker: Walker,
    share: usize,
}

struct Walker {
    state: Arc<State>,
    files: Files,
    /// A table keeps its binary known, also after the last process that ran it.
    tables: Cache<(Arc<Binary>, UnwindTable)>,
}

impl Unwinder {
    /// `share` is the memory for mappings, and again for rules.
    pub fn new(state: Arc<State>, share: usize) -> Self {
        Self {
            processes: Processes::default(),
            walker: Walker { state, files: Files::default(), tables: Cache::default() },
            share,
        }
    }

    /// Adds one record's frames to the batch.
    pub fn unwind(&mut self, record: &StackRecord<'_>, batch: &mut Batch) {
        let origin = record.origin();
        let first = batch.frames.len();
        // Only a sample's leaf is the instruction itself; the rest are return addresses.
        let exact = |index| u64::from(index != 0 || origin.source != 0);
        let kernel = record.kernel_frames().iter().enumerate();
        batch
            .frames
            .extend(kernel.map(|(index, address)| RawFrame::Kernel(address.wrapping_sub(exact(index)))));
        let (mut complete, mut serial) = (!record.kernel_is_cut(), 0);
        if let Some(registers) = record.user_registers().filter(|_| complete) {
            self.processes.advance_to(origin.time);
            let process = self.processes.sampled(origin.pid, origin.tid, origin.time);
            let owner =
                Owner { tid: origin.tid, pid: origin.pid, parent: process.parent, cgroup: origin.cgroup };
            let user = batch.frames.len();
            let walk = || {
                self.walker.walk(
                    record,
                    Registers::from_pt_regs(registers),
                    process,
                    owner,
                    &mut batch.frames,
                )
            };
            (complete, serial) = (guarded(walk).unwrap_or(false), process.serial);
            // The caller of execve has been unmapped, and the new program has yet to start.
            if !complete && record.in_exec() {
                batch.frames.truncate(user);
                complete = true;
            }
        }
        batch.stacks.push(RawStack { origin, process: serial, frames: first..batch.frames.len(), complete });
    }

    /// Closes files, and keeps the caches within their share.
    pub fn upkeep(&mut self, now: u64) {
        self.processes.sweep(now, self.share);
        self.walker.tables.trim(now, self.share, |(binary, table)| binary.layout.bytes() + table.bytes());
        self.walker.files.close();
        self.walker.files.sweep();
    }
}

impl Walker {
    /// True if the root was reached.
    fn walk(
        &mut self,
        record: &StackRecord<'_>,
        mut registers: Registers,
        process: &Process,
        owner: Owner,
        frames: &mut Vec<RawFrame>,
    ) -> bool {
        let mut is_return_address = false;
        for _ in 0..MAX_FRAMES {
            let Some(resumes_at) = registers.get(IP) else { return false };
            let address = resumes_at.wrapping_sub(is_return_address.into());
            let (frame, site) = self.locate(process, owner, address, is_return_address, record.time());
            frames.push(frame);
            let rule = site.as_ref().map_or(&Rule::FramePointer, |site| &site.rule);
            match rule.step(&mut registers, record, |address| process.mapping(address).is_some()) {
                Step::Root => return true,
                Step::Called => is_return_address = true,
                Step::Interrupted => is_return_address = false,
                Step::Failed => {
                    let left =
                        record.user_stack_top().zip(registers.get(SP)).map(|(top, sp)| top.wrapping_sub(sp));
                    return site.is_some() && left.is_some_and(|left| left <= ROOT_FRAME_BYTES);
                }
            }
        }
        false
    }

    fn locate(
        &mut self,
        process: &Process,
        owner: Owner,
        address: u64,
        is_return_address: bool,
        now: u64,
    ) -> (RawFrame, Option<Site>) {
        let Some(mapping) = process.mapping(address) else { return (RawFrame::Unmapped, None) };
        let offset = (address - mapping.region.start).wrapping_add(mapping.region.offset);
        let bound = mapping.file.get_or_init(|| {
            let bound = self.files.bind(&mapping.region, owner);
            self.state.lose(Loss::FileUnreadable, matches!(bound, MappedFile::Unreadable(_)).into());
            bound
        });
        let (binary, route) = match bound {
            MappedFile::Anonymous => return (RawFrame::Jit(address), None),
            MappedFile::Unreadable(module) => {
                return (RawFrame::Unreadable { module: module.clone(), offset }, None);
            }
            MappedFile::File { binary, route } => (binary, route),
        };
        let Some(address) = binary.layout.address_of(offset) else {
            return (RawFrame::Unreadable { module: binary.module.clone(), offset }, None);
        };
        binary.seen_in(owner, route);
        let (_, table) = self.tables.entry(binary.serial, now, || (binary.clone(), UnwindTable::default()));
        let site = table.cached(address).or_else(|| {
            let elf = binary.open()?;
            Some(table.learn(&elf, address, address + u64::from(is_return_address)))
        });
        let into_function = site.as_ref().map_or(0, |site| site.into_function);
        (RawFrame::File { binary: binary.clone(), address, into_function }, site)
    }
}
