//! Takes a runtime's plumbing out of a stack, once its frames have names.

use std::sync::Arc;

use super::builds::Build;
use crate::model::{Frame, Module};

/// Which native frames only pass on the calls of one process's runtime.
#[derive(Clone)]
pub struct Folding {
    module: Arc<Module>,
    is_dispatch: fn(&str) -> bool,
}

impl Folding {
    pub(super) fn of(build: &Build) -> Self {
        Self { module: build.binary.module.clone(), is_dispatch: build.kind.is_dispatch }
    }

    /// Folds a stack that has functions of the application. Of the runtime's frames that have no name, those
    /// that the innermost such function has called stay: they are where its time goes.
    pub fn apply(&self, frames: &mut Vec<Arc<Frame>>) {
        let Some(innermost) = frames.iter().position(|frame| frame.language().is_some()) else { return };
        let mut indexes = 0..;
        frames.retain(|frame| {
            let is_caller = indexes.next() > Some(innermost);
            let passes_on = || match frame.lines.last().filter(|_| frame.named) {
                Some(outermost) => (self.is_dispatch)(&outermost.function),
                None => is_caller,
            };
            !(frame.module == self.module && passes_on())
        });
    }
}
