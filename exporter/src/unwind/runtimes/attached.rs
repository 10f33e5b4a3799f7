//! One process's runtime: taking it up, giving the kernel its recipe, and walking a stack with its help.

use std::{rc::Rc, sync::Arc};

use pilotlight_bpf::{
    raw_sample::{RuntimeFrames, Task, UserStack},
    recipe::{Base, Recipe},
};

use super::{
    Folding, Runtime, Sample, Target,
    builds::Build,
    interleave::{greenlet_depth, interleave},
    live::Live,
    proof::{self, Recent},
    target::number,
};
use crate::{
    files::attempt,
    model::{Frames, SECOND},
    unwind::{
        Batch, Truncation,
        memory::ProcessMemory,
        native::NativeUnwinder,
        place::{CodeIn, Subject},
    },
};

/// A runtime that is starting is asked this often for each batch, and after so many tries once a second.
const TRIES_OF_A_BATCH: u32 = 3;
const EAGER_TRIES: u32 = 150;

/// A runtime of a known version, in one process.
pub struct Attached {
    build: Rc<Build>,
    /// From the file's addresses to the process's.
    bias: u64,
    runtime: Option<Box<dyn Runtime>>,
    recipe: u64,
    recent: Recent,
    /// The tries to take it up so far, and the time of the last batch that had any, and how many.
    tries: u32,
    tried: (u64, u32),
    /// The batch with which the kernel was last given the recipe.
    offered_at: Option<u64>,
    /// What its caches take.
    pub bytes: usize,
}

/// A recipe that the kernel is to follow.
pub struct Offer {
    pub task: Task,
    pub is_for_all: bool,
    pub recipe: Recipe,
}

/// How a stack is to be folded, and why if it does not reach its root.
pub type Walk = (Option<Arc<Folding>>, Result<(), Truncation>);

/// How all runtimes' frames are made.
pub struct Naming {
    pub frames: Arc<Frames>,
    pub shows_dispatch: bool,
}

impl Attached {
    pub fn new(build: Rc<Build>, bias: u64) -> Self {
        Self {
            build,
            bias,
            runtime: None,
            recipe: 0,
            recent: Recent::default(),
            tries: 0,
            tried: (0, 0),
            offered_at: None,
            bytes: 0,
        }
    }

    /// As [`super::Runtimes::walk`]; `None`, and nothing is added, while the runtime cannot be taken up.
    pub fn walk(
        &mut self,
        native: &mut NativeUnwinder,
        subject: &Subject<'_>,
        memory: &ProcessMemory<'_>,
        naming: &Naming,
        batch: &mut Batch,
    ) -> Option<Walk> {
        let (build, stack) = (self.build.clone(), subject.stack);
        let target = Live { memory, build: &build, bias: self.bias };
        self.take_up(&target, stack, batch.until);
        let copied = self.copied(&target, stack, batch);
        let runtime = self.runtime.as_mut()?;
        if runtime.steps_through_its_file() {
            native.trust_frame_pointers(&build.binary, subject.now);
        }
        let sample = Sample {
            target: &target,
            stack,
            copied: &copied.words,
            now: batch.until,
            taken_at: subject.now,
            clock: &*memory.host.clock,
            code_at: &|address| subject.process.mapping(address).map(|mapping| CodeIn::of(mapping)),
            frames: &naming.frames,
            module: &build.module,
            recent: &self.recent,
            outcome: Default::default(),
        };
        let mut walk = || {
            let mut walked = Vec::new();
            let result =
                native.walk(subject, memory, |place| runtime.step(&sample, place), |own| walked.push(own));
            proof::check(&sample);
            (walked, result)
        };
        let first = walk();
        // Once more, if it was named from caches that are out of date.
        let (mut walked, mut result) = if sample.outcome.assumed.take().is_empty() { first } else { walk() };
        let runs = runtime.runs(&sample);
        if copied.is_cut && !runs.is_empty() {
            result = result.and(Err(Truncation::UserDepth));
        } else if let Some(depth) = greenlet_depth(&walked, &runs, runtime.interpreter()) {
            walked.truncate(depth);
            result = Ok(());
        }
        interleave(walked, runs, runtime.interpreter(), naming.shows_dispatch, &mut batch.frames);
        batch.unnamed_functions += sample.outcome.unnamed.get();
        self.bytes += sample.outcome.kept_bytes.get();
        Some(((!naming.shows_dispatch).then(|| build.folding.clone()), result))
    }

    fn take_up(&mut self, target: &dyn Target, stack: &UserStack<'_>, now: u64) {
        let (tried_at, times) = self.tried;
        let times = if tried_at == now { times } else { 0 };
        let is_due =
            times < TRIES_OF_A_BATCH && (times > 0 || self.tries < EAGER_TRIES || now >= tried_at + SECOND);
        // A sleeping thread's stack comes only once.
        if self.runtime.is_none() && (is_due || stack.runtime.is_pending) {
            (self.tries, self.tried) = (self.tries.saturating_add(1), (now, times + 1));
            let (runtime, is_partial) =
                attempt(|| (self.build.kind.attach)(self.build.version()?, target, stack));
            self.runtime = runtime.filter(|_| !is_partial);
            self.recipe = self.runtime.as_ref().and_then(|runtime| runtime.recipe()).map_or(0, Recipe::id);
        }
    }

    /// What this process's recipe gives for the stack. If the kernel lacks that recipe, it is to get it.
    fn copied<'a>(
        &mut self,
        target: &dyn Target,
        stack: &'a UserStack<'_>,
        batch: &mut Batch,
    ) -> RuntimeFrames<'a> {
        let (copied, recipe) = (&stack.runtime, self.runtime.as_ref().and_then(|runtime| runtime.recipe()));
        let Some(recipe) = recipe else { return RuntimeFrames::default() };
        if copied.recipe == self.recipe {
            return RuntimeFrames { words: copied.words[..].into(), ..*copied };
        }
        // A stack that has no bytes or was copied later says nothing of what the kernel has.
        let is_lacking = (!copied.is_pending && !stack.pages.is_empty()) || self.offered_at.is_none();
        if is_lacking && self.offered_at.replace(batch.until) != Some(batch.until) {
            // Another recipe is that of other processes of the executable, which keep it.
            let is_for_all = copied.recipe == 0 && recipe.base != Base::Zero;
            batch.recipes.push(Offer { task: stack.task, is_for_all, recipe: recipe.clone() });
        }
        let followed =
            copied.is_pending.then(|| recipe.follow(stack, |address, bytes| target.number(address, bytes)));
        let followed = followed.filter(|_| has_not_run(target, stack));
        batch.unnamed_functions += u64::from(followed.is_none());
        followed.unwrap_or_default()
    }
}

/// Whether the innermost frames of a sleeping thread are still those of the copy.
fn has_not_run(target: &dyn Target, stack: &UserStack<'_>) -> bool {
    let start = stack.start.next_multiple_of(8);
    let length = stack.end.saturating_sub(start).min(4096) as usize;
    let now = target.read_each(&[(start, length)]).pop().flatten();
    now.is_some_and(|now| {
        (start..).step_by(8).zip(now.chunks_exact(8)).all(|(at, word)| stack.word(at) == Some(number(word)))
    })
}
