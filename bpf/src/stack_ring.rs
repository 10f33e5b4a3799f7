//! Reads stacks in place from a BPF ring buffer.
//!
//! libbpf's reader cannot look at a record and leave it, which is needed to put stacks and process
//! records in order of time.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::Ordering::{Acquire, Release},
};

use anyhow::{Context as _, Result};
use libbpf_rs::{Map, MapCore, MapHandle};

use crate::{
    mapped::{Mapped, PAGE},
    shared::{
        skel::types::{chain_link, frame_chain, stack_flag, stack_record},
        word_of,
    },
};

const BUSY: u64 = 1 << 31;
const DISCARDED: u64 = 1 << 30;
const HEADER_BYTES: usize = 8;
const LARGEST_RECORD: usize = 66 * PAGE;

/// The reading end of one ring.
pub struct StackRing {
    map: MapHandle,
    lost: MapHandle,
    size: usize,
    consumer: Mapped,
    /// The producer's position, the data, and as much of the data again as a record can wrap into.
    producer: Mapped,
}

impl StackRing {
    pub(crate) fn new(ring: &Map<'_>, lost: &Map<'_>) -> Result<Self> {
        let size = ring.max_entries() as usize;
        let (map, lost) = (MapHandle::try_from(ring)?, MapHandle::try_from(lost)?);
        let map_part = |offset, bytes, access| {
            Mapped::new(map.as_fd(), offset, bytes, access).context("cannot map a ring")
        };
        Ok(Self {
            consumer: map_part(0, PAGE, libc::PROT_READ | libc::PROT_WRITE)?,
            producer: map_part(PAGE, PAGE + size + LARGEST_RECORD.min(size), libc::PROT_READ)?,
            map,
            lost,
            size,
        })
    }

    /// The oldest record, if there is one and it is complete.
    pub fn peek(&self) -> Option<StackRecord<'_>> {
        let (offset, header) = self.oldest()?;
        // SAFETY: the kernel does not reuse a record's space before `advance`, which needs `&mut self`.
        let bytes = unsafe {
            self.producer.bytes(PAGE + offset + HEADER_BYTES, (header & (DISCARDED - 1)) as usize)
        }?;
        let (fixed, user) = bytes.split_at_checked(size_of::<stack_record>())?;
        // SAFETY: records are 8-byte aligned, and any bytes are a valid `stack_record`.
        let fixed = unsafe { &*fixed.as_ptr().cast::<stack_record>() };
        let (chain, pages) = user.split_at_checked(size_of::<frame_chain>()).unwrap_or_default();
        // SAFETY: as above, for `chain_link`.
        let (_, chain, _) = unsafe { chain.align_to::<chain_link>() };
        Some(StackRecord { fixed, chain, pages })
    }

    /// Gives the oldest record's space back to the kernel.
    pub fn advance(&mut self) {
        if let Some((_, header)) = self.oldest() {
            let length = (header & (DISCARDED - 1)) + HEADER_BYTES as u64;
            let position = &self.consumer.words()[0];
            position.store(position.load(Acquire) + length.next_multiple_of(8), Release);
        }
    }

    /// Stacks that found the ring full.
    pub fn lost(&self) -> u64 {
        word_of(&self.lost, 0)
    }

    fn oldest(&self) -> Option<(usize, u64)> {
        let (position, words) = (self.consumer.words()[0].load(Acquire), self.producer.words());
        let offset = position as usize & (self.size - 1);
        let header = (position < words[0].load(Acquire)).then(|| words[(PAGE + offset) / 8].load(Acquire))?;
        (header & BUSY == 0).then_some((offset, header))
    }
}

impl AsFd for StackRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

/// In whose time a stack was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Context {
    Task,
    Softirq,
    Irq,
}

/// Who was running when a stack was taken, and why it was.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// 0 for a CPU sample.
    pub source: u32,
    pub context: Context,
    pub weight: u64,
    /// For a call that has just ended, its nanoseconds.
    pub duration: u64,
    pub detail: [u64; 3],
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    pub cgroup: u64,
    /// In pilotlight's PID namespace; 0 for an idle CPU or a task outside it.
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    pub comm: [u8; 16],
    pub process_comm: [u8; 16],
}

/// One stack, still in the ring.
pub struct StackRecord<'a> {
    fixed: &'a stack_record,
    chain: &'a [chain_link],
    pages: &'a [u8],
}

impl StackRecord<'_> {
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub fn time(&self) -> u64 {
        self.fixed.time
    }

    /// Who was running, and why the stack was taken.
    pub fn origin(&self) -> Origin {
        let stack_record { cause, time, cgroup, pid, tid, cpu, comm, process_comm, .. } = *self.fixed;
        let context = match cause.context {
            0 => Context::Task,
            1 => Context::Softirq,
            _ => Context::Irq,
        };
        let (source, weight, duration, detail) = (cause.source, cause.weight, cause.duration, cause.detail);
        Origin { source, context, weight, duration, detail, time, cgroup, pid, tid, cpu, comm, process_comm }
    }

    /// The kernel's frames, the leaf first. An error of `bpf_get_stack` leaves none.
    pub fn kernel_frames(&self) -> &[u64] {
        self.fixed.kernel.get(..self.fixed.kernel_frames.into()).unwrap_or_default()
    }

    /// Whether there were more kernel frames than fit.
    pub fn kernel_is_cut(&self) -> bool {
        self.kernel_frames().len() == self.fixed.kernel.len()
    }

    /// The task's `struct pt_regs`, if it has a user side.
    pub fn user_registers(&self) -> Option<&[u64]> {
        self.has(stack_flag::STACK_HAS_USER).then_some(&self.fixed.registers)
    }

    /// Whether the task was in `execve`, where its registers may be the former program's.
    pub fn in_exec(&self) -> bool {
        self.has(stack_flag::STACK_IN_EXEC)
    }

    /// The top of the user stack, if the copy reaches it.
    pub fn user_stack_top(&self) -> Option<u64> {
        self.has(stack_flag::STACK_IS_WHOLE).then_some(self.fixed.stack_end)
    }

    /// The word at `address` of the user stack, if it was copied or lies on the frame-pointer chain.
    pub fn user_word(&self, address: u64) -> Option<u64> {
        let stack_record { stack_start, stack_end, missing_pages, .. } = self.fixed;
        if address >= *stack_start && address.saturating_add(8) <= *stack_end {
            let offset = (address - (stack_start & !(PAGE as u64 - 1))) as usize;
            let word = self.pages.get(offset..offset + 8)?;
            return (missing_pages >> (offset / PAGE) & 1 == 0).then(|| bytemuck::pod_read_unaligned(word));
        }
        self.chain.iter().take_while(|link| link.frame != 0).find_map(|link| {
            match address.wrapping_sub(link.frame) {
                0 => Some(link.caller_frame),
                8 => Some(link.return_address),
                _ => None,
            }
        })
    }

    fn has(&self, flag: stack_flag) -> bool {
        u32::from(self.fixed.flags) & flag.0 != 0
    }
}
