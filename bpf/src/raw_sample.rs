//! A stack as the kernel hands it over: registers, return addresses and bytes, not yet unwound.

use std::{borrow::Cow, collections::VecDeque};

use crate::{arch::PAGE_BYTES, recipe::Words};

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
    /// The number that user space gave the program that took it.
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

/// One stack. It borrows from the ring that it lies in, until it is copied out.
#[derive(Clone, Debug)]
pub struct RawSample<'a> {
    pub origin: Origin,
    /// The kernel's frames, the leaf first.
    pub kernel: Cow<'a, [u64]>,
    /// Whether there were more kernel frames than fit.
    pub kernel_is_cut: bool,
    /// Whether a timer took it, so that the first kernel frame is no return address.
    pub was_interrupted: bool,
    /// `None` for a kernel thread, an interrupt, or a program that sends the kernel's frames alone.
    pub user: Option<UserStack<'a>>,
}

/// A task's registers in user mode, and a copy of the used part of its stack.
#[derive(Clone, Debug, Default)]
pub struct UserStack<'a> {
    /// Its `struct pt_regs`.
    pub registers: Cow<'a, [u64]>,
    /// The addresses that were copied.
    pub start: u64,
    pub end: u64,
    /// Whether `end` is the top of the stack.
    pub is_whole: bool,
    /// Whether the task was in `execve`, where its registers may be the former program's.
    pub in_exec: bool,
    /// Whole pages, the first being the one that holds `start`. Bytes outside the copy mean nothing.
    pub pages: Cow<'a, [u8]>,
    /// A bit for each page that could not be read.
    pub missing_pages: u64,
    /// The frame-pointer chain beyond the copy, up to the first link of zero. A link is a frame's
    /// address and the two words that lie there.
    pub chain: Cow<'a, [[u64; 3]]>,
    /// Pieces from just below the top of a stack that is not whole, each with its address.
    pub root: Cow<'a, [(u64, Vec<u64>)]>,
    pub task: Task,
    pub runtime: RuntimeFrames<'a>,
}

/// Where things lie in a task's address space.
#[derive(Clone, Copy, Debug, Default)]
pub struct Task {
    /// Stands for its executable, in whichever container that runs.
    pub executable: u64,
    /// Each exec gives another, and forks keep it.
    pub stack_start: u64,
    /// The first address of the executable's code.
    pub code_start: u64,
    pub thread_pointer: u64,
}

/// What a [`crate::recipe::Recipe`] copied.
#[derive(Clone, Debug, Default)]
pub struct RuntimeFrames<'a> {
    /// The recipe's id; 0 if the task had none.
    pub recipe: u64,
    /// What its start gave, and then each frame, the innermost first.
    pub words: Cow<'a, [Words]>,
    /// Whether there were more frames.
    pub is_cut: bool,
    /// The thread was asleep, out of the program's reach, and the recipe has yet to be followed.
    pub is_pending: bool,
}

impl RawSample<'_> {
    /// Whether it has no stack, and only shows a program that may need a recipe.
    pub fn is_introduction(&self) -> bool {
        self.origin.source == u32::MAX
    }

    /// A copy of the parts that mean something.
    pub fn to_owned(&self) -> RawSample<'static> {
        let Self { origin, kernel_is_cut, was_interrupted, .. } = *self;
        let user = self.user.as_ref().map(UserStack::to_owned);
        RawSample { origin, kernel: self.kernel.to_vec().into(), kernel_is_cut, was_interrupted, user }
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        let user = |user: &UserStack| {
            let root: usize = user.root.iter().map(|(_, words)| size_of_val(&**words)).sum();
            let attached = root + size_of_val(&*user.runtime.words);
            size_of_val(&*user.registers) + user.pages.len() + size_of_val(&*user.chain) + attached
        };
        size_of::<Self>() + size_of_val(&*self.kernel) + self.user.as_ref().map_or(0, user)
    }
}

impl UserStack<'_> {
    fn to_owned(&self) -> UserStack<'static> {
        let Self { start, end, is_whole, in_exec, missing_pages, task, .. } = *self;
        let used = end.saturating_sub(start & !(PAGE_BYTES as u64 - 1)).min(self.pages.len() as u64);
        UserStack {
            registers: self.registers.to_vec().into(),
            pages: self.pages[..used as usize].to_vec().into(),
            chain: self.chain.iter().copied().take_while(|[frame, ..]| *frame != 0).collect(),
            root: self.root.to_vec().into(),
            runtime: RuntimeFrames { words: self.runtime.words.to_vec().into(), ..self.runtime },
            task,
            start,
            end,
            is_whole,
            in_exec,
            missing_pages,
        }
    }

    /// Takes a copy that was made later, from the start of the first page. It may be shorter than was meant.
    pub fn set_pages(&mut self, pages: Vec<u8>) {
        let end = (self.start & !(PAGE_BYTES as u64 - 1)) + pages.len() as u64;
        self.is_whole &= end >= self.end;
        self.runtime.is_pending = !pages.is_empty();
        (self.end, self.pages) = (end, pages.into());
    }

    /// The stack pointer and the address of the goroutine for which Go's runtime is growing a stack.
    pub fn waiting_goroutine(&self) -> Option<(u64, u64)> {
        const GOROUTINE_LINK: u64 = 8;
        self.chain.first().filter(|link| link[0] == GOROUTINE_LINK).map(|&[_, sp, address]| (sp, address))
    }

    /// Whether the frame-pointer chain may have had more links.
    pub fn chain_is_cut(&self) -> bool {
        const CHAIN_FRAMES: usize = 128;
        self.chain.iter().take_while(|[frame, ..]| *frame != 0).count() >= CHAIN_FRAMES
    }

    /// The word at `address`, if it was copied or lies on the frame-pointer chain.
    pub fn word(&self, address: u64) -> Option<u64> {
        if address >= self.start && address.saturating_add(8) <= self.end {
            let offset = (address - (self.start & !(PAGE_BYTES as u64 - 1))) as usize;
            let word = self.pages.get(offset..offset + 8)?;
            return (self.missing_pages >> (offset / PAGE_BYTES) & 1 == 0)
                .then(|| bytemuck::pod_read_unaligned(word));
        }
        let mut links = self.chain.iter().take_while(|[frame, ..]| *frame != 0);
        let linked = links.find_map(|&[frame, first, second]| match address.wrapping_sub(frame) {
            0 => Some(first),
            8 => Some(second),
            _ => None,
        });
        let in_root =
            |(start, words): &(u64, Vec<u64>)| words.get(address.checked_sub(*start)? as usize / 8).copied();
        linked.or_else(|| self.root.iter().find_map(in_root))
    }
}

/// Samples in the order in which they were written.
pub trait SampleQueue {
    /// The oldest sample, if there is one and it is complete.
    fn peek(&mut self) -> Option<RawSample<'_>>;

    /// Gives up the oldest sample.
    fn advance(&mut self);
}

impl SampleQueue for VecDeque<RawSample<'static>> {
    fn peek(&mut self) -> Option<RawSample<'_>> {
        let sample = self.front()?;
        let user = sample.user.as_ref().map(|user| UserStack {
            registers: Cow::Borrowed(&user.registers),
            pages: Cow::Borrowed(&user.pages),
            chain: Cow::Borrowed(&user.chain),
            root: Cow::Borrowed(&user.root),
            runtime: RuntimeFrames { words: Cow::Borrowed(&user.runtime.words), ..user.runtime },
            ..*user
        });
        Some(RawSample { kernel: Cow::Borrowed(&sample.kernel), user, ..*sample })
    }

    fn advance(&mut self) {
        self.pop_front();
    }
}
