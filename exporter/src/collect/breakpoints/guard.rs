//! Watches over one file that carries breakpoints.

use std::{collections::BTreeSet, fs, io, os::fd::OwnedFd, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use pilotlight_bpf::{probe::Scope, traps::TrapLog};

use super::{casualty, census::START_UP};
use crate::{
    binary::{Elf, FileId, Source},
    collect::Context,
    files::{About, Located, Opened},
    host::Host,
    model::{SECOND, text::printable},
};

/// The most processes that get breakpoints of their own.
const MAX_PROCESSES: usize = 256;
/// Each link is slow to remove. So only this many ended processes leave a scope at once, and the watch goes on.
const MAX_RETIRED: usize = 8;

/// How often to ask a guard for its scope and its casualty.
pub fn guard_interval(one_shot: bool) -> Duration {
    Duration::from_millis(if one_shot { 10 } else { 100 })
}

/// An open file whose writers have to wait.
pub struct Leased {
    descriptor: OwnedFd,
    opened: Arc<Opened>,
}

impl Leased {
    /// Fails with `WouldBlock` if the file is being written.
    pub fn take(located: &Located) -> io::Result<Self> {
        let opened = located.open()?;
        opened.lease()?;
        Ok(Self { descriptor: located.descriptor.try_clone()?, opened: Arc::new(opened) })
    }

    /// What to place the uprobes in.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.descriptor.try_clone()
    }

    /// Its content.
    pub fn source(&self) -> Source {
        Source::File(self.opened.clone())
    }

    /// What `stat` says; `None` if its content has changed, is about to, or may have.
    pub fn intact(&self) -> Option<About> {
        let now = match (self.opened.about_now(), self.opened.is_wanted().ok()?) {
            (_, Some(true)) | (Err(_), None) => return None,
            (Ok(now), _) => now,
            (Err(_), Some(false)) => self.opened.about,
        };
        (FileId::from(&now) == FileId::from(&self.opened.about)).then_some(now)
    }
}

/// Decides where a file's breakpoints may be, and when they have to go.
pub struct Guard {
    pub file: Leased,
    /// The same for each copy of the file.
    build: String,
    copies_its_code: bool,
    traps: Arc<TrapLog>,
    judged_until: u64,
    /// The targets when they were first given by PID.
    first_targets: Option<BTreeSet<u32>>,
    has_late_children: bool,
    is_crowded: bool,
    /// The processes of the last scope that still ran, and those that had ended.
    placed: BTreeSet<u32>,
    ended: BTreeSet<u32>,
    /// Since when a target has been running without its main thread.
    headless_since: Option<u64>,
    is_headless: bool,
}

impl Guard {
    /// Fails if that build has killed a process.
    pub fn new(context: &Context, file: Leased, elf: &Elf, copies_its_code: bool) -> Result<Self> {
        let about = file.opened.about;
        let build = if elf.build_id.is_empty() {
            format!("{:?}", FileId::from(&about))
        } else {
            elf.build_id.clone()
        };
        if let Some(cause) = context.breakpoints.ban_of(&build) {
            bail!(cause);
        }
        Ok(Self {
            file,
            build,
            copies_its_code,
            traps: context.breakpoints.trap_log(&context.bpf)?,
            judged_until: context.host.clock.now(),
            first_targets: None,
            has_late_children: false,
            is_crowded: false,
            placed: BTreeSet::new(),
            ended: BTreeSet::new(),
            headless_since: None,
            is_headless: false,
        })
    }

    /// The processes that are to have the breakpoints now.
    pub fn scope(&mut self, context: &Context) -> Scope {
        let (host, targets) = (&context.host, context.breakpoints.targets());
        let pids = match targets {
            _ if self.copies_its_code => {
                let targets = targets.as_ref().map(|(pids, _)| pids);
                context.breakpoints.census.lock().users(host, targets, self.file.opened.about.inode)
            }
            Some((listed, None)) => {
                let pids = listed
                    .iter()
                    .copied()
                    .filter(|pid| fs::exists(host.proc(pid)).unwrap_or(false))
                    .collect();
                if self.needs_all_processes(host, &pids) {
                    return Scope::Everywhere;
                }
                // A child that has come and gone since the last look is still listed.
                self.has_late_children |=
                    !listed.is_subset(self.first_targets.get_or_insert_with(|| listed.clone()));
                pids
            }
            _ => {
                (self.first_targets, self.has_late_children) = (None, false);
                (self.is_crowded, self.is_headless) = (false, false);
                return Scope::Everywhere;
            }
        };
        let left = self.placed.difference(&pids).filter(|pid| !fs::exists(host.proc(pid)).unwrap_or(false));
        let (ending, lingering) = (Vec::from_iter(left.copied()), std::mem::take(&mut self.ended));
        // A PID that is in use again gets its breakpoints once the old ones are gone.
        let running = pids.iter().copied().filter(|pid| !lingering.contains(pid));
        self.ended = lingering.iter().copied().chain(ending).skip(MAX_RETIRED).collect();
        self.placed = running.take(MAX_PROCESSES.min(2 * MAX_PROCESSES - self.ended.len())).collect();
        self.is_crowded |= pids.len() > MAX_PROCESSES || self.ended.len() > MAX_PROCESSES;
        Scope::Processes(&self.placed | &self.ended)
    }

    /// The kernel finds a process's memory by its main thread. A process that is exiting lacks that for a moment too.
    fn needs_all_processes(&mut self, host: &Host, pids: &BTreeSet<u32>) -> bool {
        let now = host.clock.now();
        let since = self.headless_since.unwrap_or(if self.first_targets.is_none() { 0 } else { now });
        self.headless_since = pids.iter().any(|&pid| host.has_outlived_its_main_thread(pid)).then_some(since);
        self.is_headless = self.headless_since.is_some_and(|since| now >= since + SECOND);
        self.is_headless
    }

    /// Why the breakpoints at these offsets have to go for good, if they have.
    pub fn casualty(&mut self, context: &Context, offsets: &[u64]) -> Option<String> {
        let traps = self.traps.since(self.judged_until);
        self.judged_until = traps.iter().map(|trap| trap.time).fold(self.judged_until, u64::max);
        let Some(trap) = traps.iter().find(|trap| casualty::is_ours(trap, &self.file.source(), offsets))
        else {
            return context.breakpoints.ban_of(&self.build);
        };
        let cause = format!(
            "process {} ({}) copied its code with our breakpoint in it, and got SIGTRAP there; detached for good \
             from this file",
            trap.pid,
            printable(&trap.comm)
        );
        context.breakpoints.ban(&self.build, &cause);
        Some(cause)
    }

    /// The calls that are missed for the sake of safety.
    pub fn warnings(&self) -> Vec<String> {
        let copying = format!(
            "the file may copy its code to huge pages, so a process is probed only once it has run for {} s, and \
             code that it has copied is not timed",
            START_UP.as_secs()
        );
        let late = "a target's new processes get their breakpoints a moment after they start, so their first calls \
                    may be missed; a target by name, cgroup or pod misses none";
        let crowded = format!("only {MAX_PROCESSES} processes are probed at a time, and there were more");
        let headless =
            "a target's main thread has ended, so every process that runs the file has the breakpoints";
        let all = [
            (self.is_headless, headless.into()),
            (self.copies_its_code, copying),
            (self.has_late_children, late.into()),
            (self.is_crowded, crowded),
        ];
        all.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
    }
}
