//! Stacks that are unwound and not yet named.

use std::{ops::Range, sync::Arc};

use pilotlight_bpf::raw_sample::Origin;

use super::{Folding, Found, Offer};
use crate::symbols::{Address, KernelCode};

/// The stacks of one pass over the rings.
#[derive(Default)]
pub struct Batch {
    /// Every stack up to this time is in this batch or an earlier one.
    pub until: u64,
    pub stacks: Vec<Unwound>,
    pub frames: Vec<Address>,
    pub kernel_code: Vec<KernelCode>,
    /// Records of forks, execs and mappings for which the kernel had no room.
    pub lost_records: u64,
    /// Mappings whose file could not be read.
    pub unreadable_files: u64,
    /// Frames of runtimes whose functions could not be named.
    pub unnamed_functions: u64,
    /// The runtimes that were seen for the first time, and the recipes that the kernel lacks.
    pub runtimes: Vec<Found>,
    pub recipes: Vec<Offer>,
    /// What the names of all runtimes' functions take, of the memory for symbols.
    pub runtime_bytes: usize,
}

/// One stack of a batch.
pub struct Unwound {
    pub origin: Origin,
    /// The serial number of the process.
    pub process: u64,
    /// In the batch's `frames`, the leaf first.
    pub frames: Range<usize>,
    /// `None` if it reaches its thread's root.
    pub truncation: Option<Truncation>,
    pub folding: Option<Arc<Folding>>,
}

/// Why a stack does not reach its thread's root. docs/stacks.md says what to do about each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truncation {
    NoFrames,
    KernelDepth,
    UserDepth,
    StackBytes,
    PageMissing,
    Unmapped,
    UnreadableFile,
    GeneratedCode,
    NoUnwindData,
    BadUnwindData,
}

impl Truncation {
    /// Each reason with its label, in the order of the variants.
    pub const ALL: [(Self, &str); 10] = [
        (Self::NoFrames, "no_frames"),
        (Self::KernelDepth, "kernel_depth"),
        (Self::UserDepth, "user_depth"),
        (Self::StackBytes, "stack_bytes"),
        (Self::PageMissing, "page_missing"),
        (Self::Unmapped, "unmapped"),
        (Self::UnreadableFile, "unreadable_file"),
        (Self::GeneratedCode, "generated_code"),
        (Self::NoUnwindData, "no_unwind_data"),
        (Self::BadUnwindData, "bad_unwind_data"),
    ];
}

impl Batch {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.stacks) + size_of_val(&*self.frames)
    }
}
