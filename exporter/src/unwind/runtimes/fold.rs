//! Takes a runtime's plumbing out of a stack, once its frames have names.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Kind;
use crate::model::{Frame, Module};

const MAX_NAMES: usize = 1024;

/// Which native frames of one file only pass on the calls of its runtime.
pub struct Folding {
    module: Arc<Module>,
    kind: &'static Kind,
    verdicts: Mutex<FxHashMap<Arc<str>, bool>>,
}

impl Folding {
    pub(super) fn new(kind: &'static Kind, module: Arc<Module>) -> Self {
        Self { module, kind, verdicts: Mutex::default() }
    }

    /// Folds a stack that has functions of the application. Of the runtime's frames that have no name, those
    /// that the innermost such function has called stay: they are where its time goes.
    pub fn apply(&self, frames: &mut Vec<Arc<Frame>>) {
        let Some(innermost) = frames.iter().position(|frame| frame.language().is_some()) else { return };
        let outermost = frames.iter().rposition(|frame| frame.language().is_some()).unwrap_or(innermost);
        let (mut index, mut verdicts) = (0, self.verdicts.lock());
        if verdicts.len() > MAX_NAMES {
            verdicts.clear();
        }
        frames.retain(|frame| {
            let mut passes_on = || match frame.lines.last().filter(|_| frame.named) {
                _ if self.kind.names_built_ins && (innermost..outermost).contains(&index) => true,
                Some(line) => *verdicts
                    .entry(line.function.clone())
                    .or_insert_with_key(|name| (self.kind.is_dispatch)(name)),
                None => index > innermost,
            };
            let is_kept = !(frame.module == self.module && passes_on());
            index += 1;
            is_kept
        });
    }
}
