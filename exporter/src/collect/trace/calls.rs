//! Makes one line of the entry and the exit of a system call.

use rustc_hash::FxHashMap;

use crate::model::{Shown, Traced};

/// As many as the kernel's table holds. More are left by exits that were lost.
const MAX_IN_PROGRESS: usize = 32_768;

/// Which end of a system call a record is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// It is complete as it is: a tracepoint, or a call that never returns.
    Whole,
    Entry,
    Exit,
}

/// The entries that await their exit, by thread.
#[derive(Default)]
pub struct Calls(FxHashMap<u64, Traced>);

impl Calls {
    /// What is complete now.
    pub fn pair(&mut self, task: u64, side: Side, mut traced: Traced) -> Option<Traced> {
        match side {
            Side::Whole => {}
            Side::Entry if self.0.len() >= MAX_IN_PROGRESS && !self.0.contains_key(&task) => {}
            Side::Entry => return self.0.insert(task, traced).and(None),
            // An entry has the names that execve has since unmapped. An exit has those that were not yet in
            // memory at the entry, and the addresses that the call has filled in.
            Side::Exit => {
                let entry = self.0.remove(&task).filter(|entry| entry.time == traced.time);
                let pairs = entry.into_iter().flat_map(|entry| entry.fields).zip(&mut traced.fields);
                pairs
                    .filter(|((_, early), _)| matches!(early, Shown::Text(_)))
                    .for_each(|(early, late)| *late = early);
            }
        }
        Some(traced)
    }

    /// Those whose exit has not come, the oldest first.
    pub fn unfinished(&mut self) -> Vec<Traced> {
        let mut entries: Vec<_> = std::mem::take(&mut self.0).into_values().collect();
        entries.sort_by_key(|entry| entry.time);
        entries
    }
}
