//! Keeps uprobes from harming the programs that carry them.
//!
//! A uprobe is a breakpoint at an offset of a file, in each process that is in its scope. It kills a process
//! that has it anywhere else: because the file was rewritten, or because the process copied its own code.

mod casualty;
mod census;
mod copying;
mod guard;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, Weak},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use pilotlight_bpf::{Shared, targets::TargetSet, traps::TrapLog};

use self::census::Census;
pub use self::{
    copying::copies_its_code,
    guard::{Guard, Leased, guard_interval},
};

/// The most files that are remembered to have killed a process.
const MAX_LETHAL_FILES: usize = 1024;

/// What all files' guards share.
#[derive(Default)]
pub struct Breakpoints {
    targets: Mutex<Option<TargetProcesses>>,
    census: Mutex<Census>,
    traps: Mutex<Weak<TrapLog>>,
    /// The builds that are never probed again, and why.
    lethal: Mutex<BTreeMap<String, String>>,
}

/// Targets that are given by PID.
#[derive(Clone)]
pub struct TargetProcesses {
    pub set: Arc<TargetSet>,
    /// Its program, if they are the command of `-c`, whose children's first calls count too.
    pub command: Option<PathBuf>,
}

impl Breakpoints {
    /// Says which processes are the targets; `None` if any may be.
    pub fn set_targets(&self, targets: Option<TargetProcesses>) {
        *self.targets.lock() = targets;
    }

    /// The targets, if they are given by PID, and the program of `-c`.
    pub fn targets(&self) -> Option<(BTreeSet<u32>, Option<PathBuf>)> {
        let targets = self.targets.lock().clone()?;
        Some((targets.set.pids().into_iter().collect(), targets.command))
    }

    fn trap_log(&self, shared: &Shared) -> Result<Arc<TrapLog>> {
        let mut known = self.traps.lock();
        let start = || TrapLog::start(shared).map(Arc::new).context("cannot watch for harm by breakpoints");
        let log = known.upgrade().map_or_else(start, Ok)?;
        *known = Arc::downgrade(&log);
        Ok(log)
    }

    fn ban(&self, build: &str, cause: &str) {
        let mut lethal = self.lethal.lock();
        if lethal.len() < MAX_LETHAL_FILES {
            lethal.insert(build.into(), cause.into());
        }
    }

    fn ban_of(&self, build: &str) -> Option<String> {
        self.lethal.lock().get(build).cloned()
    }
}
