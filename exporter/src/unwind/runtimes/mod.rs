//! The functions of programs that run in an interpreter or a JIT. Each runtime has a folder here.
//!
//! A runtime knows its process only as a [`Target`], so it can be replayed from a recording. All that it reads
//! there may be false, or may have changed since the sample: no name is better than a wrong one.

mod attached;
mod builds;
mod fold;
mod interleave;
mod jvm;
mod live;
mod node;
mod php;
mod proof;
mod python;
#[cfg(test)]
mod replay;
mod ruby;
mod sample;
mod target;
mod tracker;

use std::{ops::Range, sync::Arc};

use pilotlight_bpf::{raw_sample::UserStack, recipe::Recipe};

pub use self::{
    attached::Offer,
    builds::{Found, survey},
    fold::Folding,
    tracker::Runtimes,
};
use self::{sample::Sample, target::Target};
use super::place::{Place, Stepped};
use crate::{
    binary::Elf,
    model::{Frame, Language},
};

static ALL: [&Kind; 5] = [&python::KIND, &jvm::KIND, &node::KIND, &ruby::KIND, &php::KIND];

/// How one runtime is recognised, and taken up.
struct Kind {
    language: Language,
    /// Its name, as it stands before a version.
    title: &'static str,
    /// Patterns for the names of the files that it may lie in. A process's executable is always looked at.
    libraries: &'static str,
    /// A symbol that only this runtime exports.
    marker: &'static str,
    /// What decides the layout of its data: `3.11`.
    version: fn(&Elf) -> Option<String>,
    versions: &'static [&'static str],
    /// Takes up a process with the version of that index, by way of one thread. `None` if that has to be
    /// tried again, with a later sample.
    attach: Attach,
    /// Whether a function of the runtime's own only passes calls on.
    is_dispatch: fn(&str) -> bool,
    /// Whether its built-in functions have frames like the application's, so that their native frames say nothing more.
    names_built_ins: bool,
}

type Attach = fn(usize, &dyn Target, &UserStack<'_>) -> Option<Box<dyn Runtime>>;

/// One process's runtime, with the names that were read from it.
trait Runtime {
    /// What the kernel is to copy, of frames that are not on the native stack or do not last.
    fn recipe(&self) -> Option<&Recipe> {
        None
    }

    /// Passes a native frame that has no unwind data, if it is the runtime's.
    fn step(&mut self, _sample: &Sample<'_>, _place: &Place) -> Option<Stepped> {
        None
    }

    /// Whether all such frames in the runtime's own file are its to pass.
    fn steps_through_its_file(&self) -> bool {
        false
    }

    /// The frames that the recipe has copied, the innermost first.
    fn runs(&mut self, _sample: &Sample<'_>) -> Vec<Run> {
        Vec::new()
    }

    /// The machine code of the function that interprets a [`Run`].
    fn interpreter(&self) -> &[Range<u64>] {
        &[]
    }
}

/// The frames that one native call of the interpreter is running, the innermost first.
#[derive(Default)]
struct Run {
    frames: Vec<Arc<Frame>>,
    /// An address within that call's native frame, if one is known.
    anchor: Option<u64>,
}
