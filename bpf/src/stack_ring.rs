//! Reads stacks in place from a BPF ring buffer.
//!
//! libbpf's reader cannot look at a record and leave it, which is needed to put stacks and process
//! records in order of time.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::Ordering::{Acquire, Release},
};

use anyhow::{Context as _, Result};
use libbpf_rs::{MapHandle, MapType};

use crate::{
    arch::PAGE_BYTES,
    instance::create_map,
    mapped::Mapped,
    raw_sample::{Context, Origin, RawSample, SampleQueue, UserStack},
    shared::skel::types::{frame_chain, stack_flag, stack_record},
};

const BUSY: u64 = 1 << 31;
const DISCARDED: u64 = 1 << 30;
const HEADER_BYTES: usize = 8;
const LARGEST_RECORD: usize = 66 * PAGE_BYTES;

/// The reading end of one ring.
pub struct StackRing {
    map: MapHandle,
    size: usize,
    consumer: Mapped,
    /// The producer's position, the data, and as much of the data again as a record can wrap into.
    producer: Mapped,
}

impl StackRing {
    /// A ring that no program writes to yet. `size` is a power of two.
    pub fn new(size: usize) -> Result<Self> {
        let map = create_map(MapType::RingBuf, "shared_stacks", 0, 0, size as u32)?;
        let map_part = |offset, bytes, access| {
            Mapped::new(map.as_fd(), offset, bytes, access).context("cannot map a ring")
        };
        Ok(Self {
            consumer: map_part(0, PAGE_BYTES, libc::PROT_READ | libc::PROT_WRITE)?,
            producer: map_part(PAGE_BYTES, PAGE_BYTES + size + LARGEST_RECORD.min(size), libc::PROT_READ)?,
            map,
            size,
        })
    }

    fn oldest(&self) -> Option<(usize, u64)> {
        let (position, words) = (self.consumer.words()[0].load(Acquire), self.producer.words());
        let offset = position as usize & (self.size - 1);
        let header =
            (position < words[0].load(Acquire)).then(|| words[(PAGE_BYTES + offset) / 8].load(Acquire))?;
        (header & BUSY == 0).then_some((offset, header))
    }
}

impl SampleQueue for StackRing {
    fn peek(&self) -> Option<RawSample<'_>> {
        let (offset, header) = self.oldest()?;
        // SAFETY: the kernel does not reuse a record's space before `advance`, which needs `&mut self`.
        let bytes = unsafe {
            self.producer.bytes(PAGE_BYTES + offset + HEADER_BYTES, (header & (DISCARDED - 1)) as usize)
        }?;
        let (fixed, user) = bytes.split_at_checked(size_of::<stack_record>())?;
        // SAFETY: records are 8-byte aligned, and any bytes are a valid `stack_record`.
        let fixed = unsafe { &*fixed.as_ptr().cast::<stack_record>() };
        let (chain, pages) = user.split_at_checked(size_of::<frame_chain>()).unwrap_or_default();
        Some(sample_of(fixed, bytemuck::try_cast_slice(chain).unwrap_or_default(), pages))
    }

    fn advance(&mut self) {
        if let Some((_, header)) = self.oldest() {
            let length = (header & (DISCARDED - 1)) + HEADER_BYTES as u64;
            let position = &self.consumer.words()[0];
            position.store(position.load(Acquire) + length.next_multiple_of(8), Release);
        }
    }
}

impl AsFd for StackRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

fn sample_of<'a>(record: &'a stack_record, chain: &'a [[u64; 3]], pages: &'a [u8]) -> RawSample<'a> {
    let stack_record { cause, time, cgroup, pid, tid, cpu, comm, process_comm, .. } = *record;
    let context = match cause.context {
        0 => Context::Task,
        1 => Context::Softirq,
        _ => Context::Irq,
    };
    let (source, weight, duration, detail) = (cause.source, cause.weight, cause.duration, cause.detail);
    let has = |flag: stack_flag| u32::from(record.flags) & flag.0 != 0;
    // An error of `bpf_get_stack` leaves no frames.
    let kernel = record.kernel.get(..record.kernel_frames.into()).unwrap_or_default();
    RawSample {
        origin: Origin {
            source,
            context,
            weight,
            duration,
            detail,
            time,
            cgroup,
            pid,
            tid,
            cpu,
            comm,
            process_comm,
        },
        kernel_is_cut: kernel.len() == record.kernel.len(),
        kernel: kernel.into(),
        was_interrupted: has(stack_flag::STACK_INTERRUPTED),
        user: has(stack_flag::STACK_HAS_USER).then(|| UserStack {
            registers: record.registers[..].into(),
            start: record.stack_start,
            end: record.stack_end,
            is_whole: has(stack_flag::STACK_IS_WHOLE),
            in_exec: has(stack_flag::STACK_IN_EXEC),
            pages: pages.into(),
            missing_pages: record.missing_pages,
            chain: chain.into(),
        }),
    }
}
