//! Which processes are past their start-up, and which files they have mapped.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    time::Duration,
};

use crate::{host::Host, model::SECOND};

/// A program that copies its code has done so when it has run this long.
pub const START_UP: Duration = Duration::from_secs(3);
const INTERVAL: u64 = SECOND;
/// How soon a library that was loaded later is noticed.
const REREAD: u64 = 60 * SECOND;
const MAX_PROCESSES: usize = 8192;
const MAX_FILES_OF_A_PROCESS: usize = 128;

#[derive(Default)]
pub struct Census {
    taken: Option<u64>,
    processes: BTreeMap<u32, Entry>,
}

struct Entry {
    program: String,
    /// When to read its mappings, for the first time or again.
    read_at: u64,
    inodes: Vec<u64>,
}

impl Census {
    /// The processes that have started up and have a file mapped, among `targets` if there are any.
    pub fn users(&mut self, host: &Host, targets: Option<&BTreeSet<u32>>, inode: u64) -> BTreeSet<u32> {
        let now = host.clock.now();
        if self.taken.is_none_or(|taken| now >= taken + INTERVAL) {
            self.take(host, targets.cloned().unwrap_or_else(|| host.pids().collect()), now);
        }
        self.processes
            .iter()
            .filter(|(_, entry)| entry.inodes.contains(&inode))
            .map(|(&pid, _)| pid)
            .collect()
    }

    fn take(&mut self, host: &Host, pids: BTreeSet<u32>, now: u64) {
        let start_up = START_UP.as_nanos() as u64;
        // The kernel does not say when a process ran its program. So its age has to do for one that nobody watched.
        let was_watching = self.taken.replace(now).is_some_and(|taken| now < taken + start_up);
        let mut known = std::mem::take(&mut self.processes);
        let entry = |pid| {
            let link = fs::read_link(host.proc(format_args!("{pid}/exe"))).ok()?;
            let program = link.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
            let mut entry =
                known.remove(&pid).filter(|entry| entry.program == program).unwrap_or_else(|| {
                    let age = if was_watching { None } else { host.age_of(pid) };
                    let wait = START_UP.saturating_sub(age.unwrap_or_default());
                    Entry { program, read_at: now + wait.as_nanos() as u64, inodes: Vec::new() }
                });
            if now >= entry.read_at {
                entry.inodes = host.mapped_inodes(pid).take(MAX_FILES_OF_A_PROCESS).collect();
                entry.read_at = now + REREAD;
            }
            Some((pid, entry))
        };
        self.processes = pids.into_iter().filter_map(entry).take(MAX_PROCESSES).collect();
    }
}
