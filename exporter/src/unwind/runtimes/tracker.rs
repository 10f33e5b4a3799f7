//! Finds each sampled process's runtime, keeps it, and walks the process's stacks with its help.

use std::{collections::BTreeSet, rc::Rc, sync::Arc};

use pilotlight_bpf::{
    raw_sample::{RuntimeFrames, Task, UserStack},
    recipe::{Base, Recipe},
};
use rustc_hash::FxHashMap;

use super::{
    Folding, Found, Runtime, Sample, Target,
    builds::{Build, is_likely_library},
    interleave::interleave,
    live::Live,
    proof,
};
use crate::{
    files::attempt,
    host::{
        Host,
        processes::{Mapping, Processes},
    },
    model::{Frames, Language, SECOND},
    symbols::{Address, cache::Cache},
    unwind::{
        Batch, Truncation,
        memory::{Allowance, Pages, ProcessMemory},
        native::{CodeIn, NativeUnwinder, Subject},
    },
};

/// A runtime that is starting is asked this often for each batch, and after so many tries once a second.
const TRIES_OF_A_BATCH: u32 = 3;
const EAGER_TRIES: u32 = 150;
const MAX_FOUND: usize = 64;
/// About what a process or a file takes here before anything is read from it.
const ENTRY_BYTES: usize = 128;

/// The runtimes of the sampled processes.
pub struct Runtimes {
    host: Host,
    frames: Arc<Frames>,
    languages: Vec<Language>,
    shows_dispatch: bool,
    /// By the serial number of the binary, and of the process.
    builds: Cache<Option<Rc<Build>>>,
    processes: FxHashMap<u64, Tracked>,
    pages: Rc<Pages>,
    found: BTreeSet<Found>,
    /// What all processes take.
    bytes: usize,
}

#[derive(Default)]
struct Tracked {
    pid: u32,
    sampled_at: u64,
    allowance: Allowance,
    /// How many files the process had mapped when they were last searched for a runtime.
    searched: Option<u32>,
    inside: Option<Inside>,
    bytes: usize,
}

/// A runtime of a known version, in one process.
struct Inside {
    build: Rc<Build>,
    /// From the file's addresses to the process's.
    bias: u64,
    runtime: Option<Box<dyn Runtime>>,
    recipe: u64,
    /// The tries to attach so far, and the time of the last batch that had any, and how many.
    tries: u32,
    tried: (u64, u32),
    /// The batch with which the kernel was last given the recipe.
    offered_at: Option<u64>,
}

impl Runtimes {
    pub fn new(host: Host, frames: Arc<Frames>) -> Self {
        let (languages, builds, processes, pages, found) = Default::default();
        Self { host, frames, languages, shows_dispatch: false, builds, processes, pages, found, bytes: 0 }
    }

    /// Says whether the languages are others than before. All that was known of runtimes is then forgotten.
    pub fn configure(&mut self, languages: &[Language], shows_dispatch: bool) -> bool {
        let is_other = self.languages != languages;
        if is_other {
            *self =
                Self { languages: languages.to_vec(), ..Self::new(self.host.clone(), self.frames.clone()) };
        }
        self.shows_dispatch = shows_dispatch;
        is_other
    }

    pub fn end_batch(&mut self) {
        self.pages.clear();
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Forgets the processes that have ended, and those sampled longest ago while all take over `most_bytes`.
    pub fn upkeep(&mut self, now: u64, running: &Processes, most_bytes: usize) {
        self.processes.retain(|&serial, own| running.serial_of(own.pid) == Some(serial));
        self.bytes = self.builds.trim(now, most_bytes / 8, |_| ENTRY_BYTES);
        let mut by_age: Vec<_> =
            self.processes.iter().map(|(&serial, own)| (own.sampled_at, serial, own.bytes)).collect();
        by_age.sort_unstable();
        for (_, serial, bytes) in by_age.into_iter().rev() {
            if self.bytes + bytes > most_bytes {
                self.processes.remove(&serial);
            } else {
                self.bytes += bytes;
            }
        }
        self.processes.shrink_to(2 * self.processes.len());
    }

    /// Adds a stack's frames to the batch. Says how they are to be folded, and why if the root is not among them.
    pub fn walk(
        &mut self,
        native: &mut NativeUnwinder,
        subject: &Subject<'_>,
        batch: &mut Batch,
    ) -> (Option<Folding>, Result<(), Truncation>) {
        let (Subject { stack, process, owner, .. }, now) = (*subject, batch.until);
        let mut tracked = self.processes.remove(&process.serial).unwrap_or_else(|| {
            self.bytes += ENTRY_BYTES;
            Tracked { pid: owner.pid, bytes: ENTRY_BYTES, ..Tracked::default() }
        });
        tracked.sampled_at = now;
        let (host, pages, allowance) = (&self.host.clone(), &self.pages.clone(), &tracked.allowance);
        let memory = ProcessMemory { host, owner, serial: process.serial, pages, allowance, now };
        if tracked.inside.is_none()
            && tracked.searched != Some(process.files_mapped)
            && !self.languages.is_empty()
        {
            let (inside, is_stalled) = attempt(|| self.search(native, subject, &memory, batch));
            (tracked.inside, tracked.searched) = (inside, Some(process.files_mapped).filter(|_| !is_stalled));
        }
        let mut result = None;
        if let Some(inside) = &mut tracked.inside {
            let build = inside.build.clone();
            let target = Live { memory: &memory, build: &build, bias: inside.bias };
            inside.attach(&target, stack, now);
            let copied = inside.copied(&target, stack, batch);
            if let Some(runtime) = &mut inside.runtime {
                let (code_at, frames, module) =
                    (|at| process.mapping(at).map(|own| CodeIn::of(own)), &*self.frames, &build.module);
                let outcome = Default::default();
                let sample = Sample {
                    target: &target,
                    stack,
                    copied: &copied.words,
                    now,
                    taken_at: subject.now,
                    clock: &*host.clock,
                    code_at: &code_at,
                    frames,
                    module,
                    outcome,
                };
                let walk = walk_with(
                    &mut **runtime,
                    &sample,
                    native,
                    subject,
                    &memory,
                    self.shows_dispatch,
                    &mut batch.frames,
                );
                batch.unnamed_functions += sample.outcome.unnamed.get();
                tracked.bytes += sample.outcome.kept_bytes.get();
                self.bytes += sample.outcome.kept_bytes.get();
                let whole = if copied.is_cut && !runtime.interpreter().is_empty() {
                    Err(Truncation::UserDepth)
                } else {
                    Ok(())
                };
                result = Some(((!self.shows_dispatch).then(|| Folding::of(&build)), walk.and(whole)));
            }
        }
        let result = result.unwrap_or_else(|| {
            (None, native.walk(subject, &memory, |_| None, |walked| batch.frames.push(walked.frame)))
        });
        self.processes.insert(process.serial, tracked);
        result
    }

    /// Looks at the process's executable, and at the libraries whose names are a runtime's.
    fn search(
        &mut self,
        native: &mut NativeUnwinder,
        subject: &Subject<'_>,
        memory: &ProcessMemory<'_>,
        batch: &mut Batch,
    ) -> Option<Inside> {
        let Subject { stack, process, now, .. } = *subject;
        let is_likely =
            |mapping: &&Arc<Mapping>| mapping.region.inode != 0 && is_likely_library(&mapping.region);
        for mapping in
            process.mapping(stack.task.code_start).into_iter().chain(process.mappings().filter(is_likely))
        {
            let Some((binary, bias)) = native.binary(mapping, memory) else { continue };
            if !self.builds.contains(binary.serial) {
                let Some(elf) = native.open_paged(&binary) else { continue };
                let (build, false) = attempt(|| Build::of(&binary, &elf)) else { continue };
                self.builds.entry(binary.serial, now, || build.map(Rc::new));
            }
            let build = self.builds.entry(binary.serial, now, || None).clone();
            let Some(build) = build.filter(|build| self.languages.contains(&build.kind.language)) else {
                continue;
            };
            if self.found.len() < MAX_FOUND && self.found.insert(build.found.clone()) {
                batch.runtimes.push(build.found.clone());
            }
            if build.found.supported {
                return Some(Inside {
                    build,
                    bias,
                    runtime: None,
                    recipe: 0,
                    tries: 0,
                    tried: (0, 0),
                    offered_at: None,
                });
            }
        }
        None
    }
}

/// Walks a stack, and once more if it was named from caches that are out of date.
fn walk_with(
    runtime: &mut dyn Runtime,
    sample: &Sample<'_>,
    native: &mut NativeUnwinder,
    subject: &Subject<'_>,
    memory: &ProcessMemory<'_>,
    shows_dispatch: bool,
    frames: &mut Vec<Address>,
) -> Result<(), Truncation> {
    let mut walk = || {
        let mut walked = Vec::new();
        let result =
            native.walk(subject, memory, |place| runtime.step(sample, place), |own| walked.push(own));
        (walked, result)
    };
    let first = walk();
    proof::check(sample);
    let (walked, result) = if sample.outcome.assumed.take().is_empty() { first } else { walk() };
    proof::check(sample);
    let runs = runtime.runs(sample);
    interleave(walked, runs, runtime.interpreter(), shows_dispatch, frames);
    result
}

impl Inside {
    fn attach(&mut self, target: &dyn Target, stack: &UserStack<'_>, now: u64) {
        let (tried_at, times) = self.tried;
        let is_due = if tried_at == now {
            times < TRIES_OF_A_BATCH
        } else {
            self.tries < EAGER_TRIES || now >= tried_at + SECOND
        };
        if self.runtime.is_none() && is_due {
            (self.tries, self.tried) =
                (self.tries.saturating_add(1), (now, if tried_at == now { times + 1 } else { 1 }));
            self.runtime =
                self.build.version().and_then(|version| (self.build.kind.attach)(version, target, stack));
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
        let Some(recipe) = self.runtime.as_ref().and_then(|runtime| runtime.recipe()) else {
            return RuntimeFrames::default();
        };
        let copied = &stack.runtime;
        if copied.recipe == self.recipe {
            return RuntimeFrames { words: copied.words[..].into(), ..*copied };
        }
        let is_asleep = copied.is_pending;
        if (!is_asleep || self.offered_at.is_none())
            && self.offered_at.replace(batch.until) != Some(batch.until)
        {
            // Another recipe is that of other processes of the executable, which keep it.
            batch.recipes.push(Offer {
                task: stack.task,
                is_for_all: copied.recipe == 0 && recipe.base != Base::Zero,
                recipe: recipe.clone(),
            });
        }
        let followed =
            is_asleep.then(|| recipe.follow(stack, |address, bytes| target.number(address, bytes)));
        followed.filter(|_| has_not_run(target, stack)).unwrap_or_default()
    }
}

/// A recipe that the kernel is to follow.
pub struct Offer {
    pub task: Task,
    pub is_for_all: bool,
    pub recipe: Recipe,
}

/// Whether the innermost frames of a sleeping thread are still those of the copy.
fn has_not_run(target: &dyn Target, stack: &UserStack<'_>) -> bool {
    let start = stack.start.next_multiple_of(8);
    let length = stack.end.saturating_sub(start).min(4096) as usize;
    let now = target.read_each(&[(start, length)]).pop().flatten();
    now.is_some_and(|now| {
        (start..)
            .step_by(8)
            .zip(now.chunks_exact(8))
            .all(|(at, word)| stack.word(at) == Some(super::target::number(word)))
    })
}
