//! What a runtime is given to name one stack with.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use pilotlight_bpf::{
    raw_sample::UserStack,
    recipe::{self, IDENTITY, Step, Words},
};

use super::{
    Place, Target,
    proof::{Proof, Recent},
    target::Offset,
};
use crate::{
    arch::{IP, jit},
    binary::unwind::Registers,
    model::{Clock, Frame, Frames, Line, Module, text::printable},
    unwind::place::CodeIn,
};

/// About what a cache's entry takes, besides what it points to.
const ENTRY_BYTES: usize = 96;

/// One stack of a process.
pub struct Sample<'a> {
    pub target: &'a dyn Target,
    pub stack: &'a UserStack<'a>,
    /// What the recipe's start gave, and then its frames; empty if another recipe was followed, or none.
    pub copied: &'a [Words],
    /// When the samples of its batch were taken out of their rings. The process is read only after that.
    pub now: u64,
    pub taken_at: u64,
    pub clock: &'a dyn Clock,
    /// Where the code at an address lies; `None` if there is none.
    pub code_at: &'a dyn Fn(u64) -> Option<CodeIn>,
    pub frames: &'a Frames,
    pub module: &'a Arc<Module>,
    pub recent: &'a Recent,
    pub outcome: Outcome,
}

/// What naming a stack has led to.
#[derive(Default)]
pub struct Outcome {
    /// What the runtime's caches have grown by.
    pub kept_bytes: Cell<usize>,
    /// The frames that could not be named.
    pub unnamed: Cell<u64>,
    /// What was taken from a cache, and has yet to be confirmed.
    pub assumed: RefCell<Vec<Proof>>,
}

impl Sample<'_> {
    /// The frame of these functions, the innermost first, which the caller is going to keep.
    pub fn frame(&self, lines: Vec<Line>) -> Arc<Frame> {
        self.keep(size_of_val(&*lines));
        self.frames.named(self.module, 0, lines)
    }

    /// The frame of a function that cannot be named.
    pub fn unnamed(&self) -> Arc<Frame> {
        self.outcome.unnamed.update(|count| count + 1);
        self.frames.unnamed(self.module, 0, &self.module.path)
    }

    /// A name or a path that the caller is going to keep.
    pub fn text(&self, bytes: &[u8]) -> Arc<str> {
        self.keep(bytes.len());
        printable(bytes).into()
    }

    /// Notes that a cache has a new entry, which points to so many bytes.
    pub fn keep(&self, bytes: usize) {
        self.outcome.kept_bytes.update(|kept| kept + ENTRY_BYTES + bytes);
    }

    /// Whether `steps` still give the identity that they gave when the frame was copied. If not, its
    /// function is gone, and something else may lie in its place.
    pub fn is_unchanged(&self, frame: &Words, steps: &[Step]) -> bool {
        let (mut words, identity) = (*frame, usize::from(IDENTITY));
        words[identity] = 0;
        recipe::run(steps, words, |address, bytes| self.target.number(address, bytes))[identity]
            == frame[identity]
    }

    /// A word of the stack's copy.
    pub fn slot(&self, base: u64, offset: impl Offset) -> Option<u64> {
        self.stack.word(offset.added_to(base))
    }

    /// The registers after a return that leaves the stack pointer at `sp`, if that leads to code.
    pub fn returned(&self, place: &Place, sp: u64, pops_frame_pointer: bool) -> Option<Registers> {
        let caller =
            Registers(jit::returned(place.registers.0, sp, pops_frame_pointer, |at| self.stack.word(at))?);
        (self.code_at)(caller.get(IP)?).filter(|_| sp > place.sp()).map(|_| caller)
    }
}
