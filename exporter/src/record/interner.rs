//! Lets the windows that are read from the disk for one purpose share their frames and labels.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::memory::LABEL_SET_BYTES;
use crate::model::{Frames, Labels};

#[derive(Default)]
pub struct Interner {
    pub frames: Frames,
    labels: FxHashSet<Arc<Labels>>,
}

impl Interner {
    /// The shared copy.
    pub fn labels(&mut self, labels: Labels) -> Arc<Labels> {
        self.labels.get(&labels).cloned().unwrap_or_else(|| {
            let shared = Arc::new(labels);
            self.labels.insert(shared.clone());
            shared
        })
    }

    /// Frees what nothing uses any more.
    pub fn sweep(&mut self) {
        self.frames.sweep();
        self.labels.retain(|labels| Arc::strong_count(labels) > 1);
    }

    /// About the memory of what it holds.
    pub fn bytes(&self) -> usize {
        self.frames.bytes() + self.labels.len() * LABEL_SET_BYTES
    }
}
