//! What passes from the first thread to the second: stacks that are unwound and not yet named.

use std::{ops::Range, sync::Arc};

use pilotlight_bpf::stack_ring::Origin;

use crate::{host::files::Binary, model::Module};

/// The stacks of one pass over the rings.
#[derive(Default)]
pub(super) struct Batch {
    /// Every stack up to this time is in this batch or an earlier one.
    pub until: u64,
    pub stacks: Vec<RawStack>,
    pub frames: Vec<RawFrame>,
    /// BPF programs that came or went: address, size and name.
    pub kernel_code: Vec<(u64, u64, Option<String>)>,
}

pub(super) struct RawStack {
    pub origin: Origin,
    /// The serial number of the process.
    pub process: u64,
    /// In the batch's `frames`, the leaf first.
    pub frames: Range<usize>,
    pub complete: bool,
}

/// An address within the instruction that is running: for a caller, the call.
pub(super) enum RawFrame {
    Kernel(u64),
    File { binary: Arc<Binary>, address: u64, into_function: u32 },
    Unreadable { module: Arc<Module>, offset: u64 },
    Jit(u64),
    Unmapped,
}

impl Batch {
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.stacks) + size_of_val(&*self.frames)
    }
}
