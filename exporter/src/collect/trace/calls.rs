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

    /// Those whose exit has not come, the oldest first. If exits were lost, `in_progress` has the thread and the
    /// start of each call that the kernel knows not to have returned. The others are counted among the lost.
    pub fn unfinished(&mut self, in_progress: Option<&FxHashSet<(u64, u64)>>) -> Vec<Traced> {
        self.0.retain(|&task, entry| in_progress.is_none_or(|calls| calls.contains(&(task, entry.time))));
        let mut entries: Vec<_> = std::mem::take(&mut self.0).into_values().collect();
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
        let left = calls.unfinished(Some(&FxHashSet::from_iter([(2, 20), (3, 35)])));
        assert_eq!(Vec::from_iter(left.iter().map(|entry| entry.time)), [20]);
    }
}
