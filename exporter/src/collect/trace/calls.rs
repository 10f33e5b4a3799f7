//! Makes one line of the entry and the exit of a system call.

use rustc_hash::{FxHashMap, FxHashSet};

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

/// The calls that await their exit.
#[derive(Default)]
pub struct Calls {
    /// By thread.
    entries: FxHashMap<u64, Traced>,
    /// Known only if exits were lost.
    in_progress: Option<FxHashSet<(u64, u64)>>,
}

impl Calls {
    /// What is complete now.
    pub fn pair(&mut self, task: u64, side: Side, mut traced: Traced) -> Option<Traced> {
        match side {
            Side::Whole => {}
            Side::Entry if self.entries.len() >= MAX_IN_PROGRESS && !self.entries.contains_key(&task) => {}
            Side::Entry => return self.entries.insert(task, traced).and(None),
            // An entry has the names that execve has since unmapped. An exit has those that were not yet in
            // memory at the entry, and the addresses that the call has filled in.
            Side::Exit => {
                let entry = self.entries.remove(&task).filter(|entry| entry.time == traced.time);
                let pairs = entry.into_iter().flat_map(|entry| entry.fields).zip(&mut traced.fields);
                pairs
                    .filter(|((_, early), _)| matches!(early, Shown::Text(_)))
                    .for_each(|(early, late)| *late = early);
            }
        }
        Some(traced)
    }

    /// `in_progress` has the thread and the start of each call that the kernel knows not to have returned. Any
    /// other whose exit does not come is counted among the lost already.
    pub fn note_lost_exits(&mut self, in_progress: Vec<(u64, u64)>) {
        self.in_progress = Some(in_progress.into_iter().collect());
    }

    /// Those that have not returned, the oldest first.
    pub fn unfinished(&mut self) -> Vec<Traced> {
        let in_progress = self.in_progress.as_ref();
        self.entries
            .retain(|&task, entry| in_progress.is_none_or(|calls| calls.contains(&(task, entry.time))));
        let mut entries: Vec<_> = std::mem::take(&mut self.entries).into_values().collect();
        entries.sort_by_key(|entry| entry.time);
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_whose_exit_was_lost_is_not_shown_as_in_progress() {
        let mut calls = Calls::default();
        for (task, time) in [(1, 10), (2, 20), (3, 30)] {
            let (event, comm, fields) = ("syscalls:sys_enter_write".into(), "dd".into(), Vec::new());
            let entry = Traced {
                time,
                event,
                pid: 7,
                tid: 7,
                comm,
                cpu: 0,
                fields,
                syscall: Some("write"),
                returned: None,
            };
            assert!(calls.pair(task, Side::Entry, entry).is_none());
        }
        calls.note_lost_exits(vec![(2, 20), (3, 35)]);
        let left = calls.unfinished();
        assert_eq!(Vec::from_iter(left.iter().map(|entry| entry.time)), [20]);
    }
}
