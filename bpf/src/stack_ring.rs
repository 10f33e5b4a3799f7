//! The ring that programs send stacks to.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd},
};

use anyhow::Result;
use libbpf_rs::{MapHandle, MapType};

use crate::{
    bells::Bells,
    instance::create_map,
    raw_sample::{Context, Origin, RawSample, RuntimeFrames, SampleQueue, Task, UserStack},
    recipe::Words,
    ring::Reader,
    shared::skel::types::{attachment, frame_chain, stack_flag, stack_record},
};

/// Each CPU writes one stack at a time, or two if it is interrupted. More are of stacks that found no room.
const MAX_AWAITED: usize = 64;

/// One ring, with its reading end.
pub struct StackRing {
    pub(crate) map: MapHandle,
    reader: Reader,
    /// Those that are rung for its stacks. Nobody else empties them.
    pub(crate) bells: Bells,
    awaited: VecDeque<Attached>,
}

/// The attachments of a stack that has yet to be read.
#[derive(Default)]
struct Attached {
    token: u64,
    root: Vec<(u64, Vec<u64>)>,
    frames: Vec<Words>,
}

impl StackRing {
    /// A ring that no program writes to yet. `size` is a power of two.
    pub fn new(size: usize) -> Result<Self> {
        let map = create_map(MapType::RingBuf, "shared_stacks", 0, 0, size as u32)?;
        Ok(Self { reader: Reader::of(&map)?, map, bells: Bells::default(), awaited: VecDeque::new() })
    }

    /// Reads on to the next stack.
    fn take_attachments(&mut self) {
        while let Some(record) = self.reader.peek().filter(|record| record.len() == size_of::<attachment>()) {
            // SAFETY: records are 8-byte aligned, and any bytes are a valid `attachment`.
            let attachment { token, used_words, address, words } = unsafe { &*record.as_ptr().cast() };
            let words = words.get(..*used_words as usize).unwrap_or_default();
            let index = self.awaited.iter().rposition(|own| own.token == *token).unwrap_or_else(|| {
                self.awaited.drain(..self.awaited.len().saturating_sub(MAX_AWAITED));
                self.awaited.push_back(Attached { token: *token, ..Attached::default() });
                self.awaited.len() - 1
            });
            match address {
                0 => self.awaited[index].frames.extend(words.as_chunks().0),
                _ => self.awaited[index].root.push((*address, words.to_vec())),
            }
            self.reader.advance();
        }
    }
}

fn split(record: &[u8]) -> Option<(&stack_record, &[u8])> {
    let (fixed, user) = record.split_at_checked(size_of::<stack_record>())?;
    // SAFETY: records are 8-byte aligned, and any bytes are a valid `stack_record`.
    Some((unsafe { &*fixed.as_ptr().cast() }, user))
}

impl SampleQueue for StackRing {
    fn peek(&mut self) -> Option<RawSample<'_>> {
        self.take_attachments();
        // An attachment may have been completed since.
        let (fixed, user) = split(self.reader.peek().filter(|own| own.len() != size_of::<attachment>())?)?;
        let (chain, pages) = user.split_at_checked(size_of::<frame_chain>()).unwrap_or_default();
        let mut sample = sample_of(fixed, bytemuck::try_cast_slice(chain).unwrap_or_default(), pages);
        let attached = self.awaited.iter().rfind(|own| own.token == fixed.token);
        if let (Some(user), Some(attached)) = (&mut sample.user, attached) {
            (user.root, user.runtime.words) = (attached.root[..].into(), attached.frames[..].into());
        }
        Some(sample)
    }

    fn advance(&mut self) {
        if let Some((record, _)) = self.reader.peek().and_then(split) {
            self.awaited.retain(|own| own.token != record.token);
        }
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
            root: Default::default(),
            task: Task {
                executable: record.program.executable,
                stack_start: record.program.stack_start,
                code_start: record.code_start,
                thread_pointer: record.thread_pointer,
            },
            runtime: RuntimeFrames {
                recipe: record.recipe,
                is_cut: has(stack_flag::STACK_FRAMES_CUT),
                ..RuntimeFrames::default()
            },
        }),
    }
}
