//! Takes a runtime's plumbing out of a stack, once its frames have names.

use std::sync::Arc;

use super::{Kind, builds::Build};
use crate::model::{Frame, Module};

/// Which native frames only pass on the calls of one process's runtime.
#[derive(Clone)]
pub struct Folding {
    module: Arc<Module>,
    kind: &'static Kind,
}

impl Folding {
    pub(super) fn of(build: &Build) -> Self {
        Self { module: build.binary.module.clone(), kind: build.kind }
    }

    /// Folds a stack that has functions of the application. Of the runtime's frames that have no name, those
    /// that the innermost such function has called stay: they are where its time goes.
    pub fn apply(&self, frames: &mut Vec<Arc<Frame>>) {
        let Some(innermost) = frames.iter().position(|frame| frame.language().is_some()) else { return };
        let outermost = frames.iter().rposition(|frame| frame.language().is_some()).unwrap_or(innermost);
        let mut index = 0;
        frames.retain(|frame| {
            let passes_on = || match frame.lines.last().filter(|_| frame.named) {
                _ if self.kind.names_built_ins && (innermost..outermost).contains(&index) => true,
                Some(line) => (self.kind.is_dispatch)(&line.function),
                None => index > innermost,
            };
            let is_kept = !(frame.module == self.module && passes_on());
            index += 1;
            is_kept
        });
    }
}
