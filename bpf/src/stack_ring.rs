//! The ring that programs send stacks to.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use libbpf_rs::{MapHandle, MapType};

use crate::{
    bells::Bells,
    instance::create_map,
    raw_sample::{Context, Origin, RawSample, SampleQueue, UserStack},
    ring::Reader,
    shared::skel::types::{frame_chain, stack_flag, stack_record},
};

/// One ring, with its reading end.
pub struct StackRing {
    pub(crate) map: MapHandle,
    reader: Reader,
    /// Those that are rung for its stacks. Nobody else empties them.
    pub(crate) bells: Bells,
}

impl StackRing {
    /// A ring that no program writes to yet. `size` is a power of two.
    pub fn new(size: usize) -> Result<Self> {
        let map = create_map(MapType::RingBuf, "shared_stacks", 0, 0, size as u32)?;
        Ok(Self { reader: Reader::of(&map)?, map, bells: Bells::default() })
    }
}

impl SampleQueue for StackRing {
    fn peek(&self) -> Option<RawSample<'_>> {
        let (fixed, user) = self.reader.peek()?.split_at_checked(size_of::<stack_record>())?;
        // SAFETY: records are 8-byte aligned, and any bytes are a valid `stack_record`.
        let fixed = unsafe { &*fixed.as_ptr().cast::<stack_record>() };
        let (chain, pages) = user.split_at_checked(size_of::<frame_chain>()).unwrap_or_default();
        Some(sample_of(fixed, bytemuck::try_cast_slice(chain).unwrap_or_default(), pages))
    }

    fn advance(&mut self) {
        self.reader.advance();
        self.bells.make_room(self.reader.peek().is_none());
    }
}

impl AsFd for StackRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

pub(crate) fn sample_of<'a>(
    record: &'a stack_record,
    chain: &'a [[u64; 3]],
    pages: &'a [u8],
) -> RawSample<'a> {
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
