//! Finds each sampled process's runtime, and keeps it within the memory for names.

use std::{collections::BTreeSet, rc::Rc, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    Found,
    attached::{Attached, Naming, Walk},
    builds::{Build, is_likely_library},
};
use crate::{
    files::attempt,
    host::{
        Host,
        processes::{Mapping, Processes},
    },
    model::{Frames, Language},
    symbols::cache::Cache,
    unwind::{
        Batch,
        memory::{Allowance, Pages, ProcessMemory},
        native::NativeUnwinder,
        place::Subject,
    },
};

const MAX_FOUND: usize = 64;
/// About what a process or a file takes here before anything is read from it.
const ENTRY_BYTES: usize = 128;

/// The runtimes of the sampled processes.
pub struct Runtimes {
    host: Host,
    naming: Naming,
    builds: Builds,
    /// By serial number.
    processes: FxHashMap<u64, Tracked>,
    pages: Pages,
    /// What the processes and the builds take.
    bytes: usize,
}

#[derive(Default)]
struct Builds {
    languages: Vec<Language>,
    /// By the binary's serial number; `None` if it holds no runtime.
    known: Cache<Option<Rc<Build>>>,
    reported: BTreeSet<Found>,
}

#[derive(Default)]
struct Tracked {
    pid: u32,
    sampled_at: u64,
    allowance: Allowance,
    /// How many files the process had mapped when they were last searched for a runtime.
    searched: Option<u32>,
    attached: Option<Box<Attached>>,
}

impl Tracked {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.attached.as_ref().map_or(0, |attached| 8 * ENTRY_BYTES + attached.bytes)
    }
}

impl Runtimes {
    pub fn new(host: Host, frames: Arc<Frames>) -> Self {
        let (builds, processes, pages) = Default::default();
        Self { host, naming: Naming { frames, shows_dispatch: false }, builds, processes, pages, bytes: 0 }
    }

    /// Says whether the languages are others than before. All that was known of runtimes is then forgotten.
    pub fn configure(&mut self, languages: &[Language], shows_dispatch: bool) -> bool {
        let is_other = self.builds.languages != languages;
        if is_other {
            self.builds = Builds { languages: languages.to_vec(), ..Builds::default() };
            (self.processes, self.bytes) = Default::default();
        }
        self.naming.shows_dispatch = shows_dispatch;
        is_other
    }

    pub fn end_batch(&mut self) {
        self.pages.clear();
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Forgets the processes that have ended, and those sampled longest ago while all take over `most_bytes`.
    pub fn upkeep(&mut self, now: u64, running: &Processes, most_bytes: usize) {
        self.processes.retain(|&serial, own| running.serial_of(own.pid) == Some(serial));
        self.bytes = self.builds.known.trim(now, most_bytes / 8, |_| ENTRY_BYTES);
        let mut by_age: Vec<_> =
            self.processes.iter().map(|(&serial, own)| (own.sampled_at, serial, own.bytes())).collect();
        by_age.sort_unstable();
        for (_, serial, bytes) in by_age.into_iter().rev() {
            if self.bytes + bytes > most_bytes {
                self.processes.remove(&serial);
            } else {
                self.bytes += bytes;
            }
        }
        self.processes.shrink_to(2 * self.processes.len());
    }

    /// Adds a stack's frames to the batch.
    pub fn walk(&mut self, native: &mut NativeUnwinder, subject: &Subject<'_>, batch: &mut Batch) -> Walk {
        let (Subject { process, owner, .. }, now, mut before) = (*subject, batch.until, 0);
        let entry = self.processes.entry(process.serial).and_modify(|known| before = known.bytes());
        let tracked = entry.or_insert_with(|| Tracked { pid: owner.pid, ..Tracked::default() });
        tracked.sampled_at = now;
        let (host, pages, allowance) = (&self.host, &self.pages, &tracked.allowance);
        let memory = ProcessMemory { host, owner, serial: process.serial, pages, allowance, now };
        if tracked.attached.is_none() && tracked.searched != Some(process.files_mapped) {
            let (attached, is_stalled) = attempt(|| self.builds.search(native, subject, &memory, batch));
            (tracked.attached, tracked.searched) =
                (attached, Some(process.files_mapped).filter(|_| !is_stalled));
        }
        let walked =
            tracked.attached.as_mut().and_then(|own| own.walk(native, subject, &memory, &self.naming, batch));
        let walked = walked.unwrap_or_else(|| {
            (None, native.walk(subject, &memory, |_| None, |own| batch.frames.push(own.frame)))
        });
        self.bytes += tracked.bytes() - before;
        walked
    }
}

impl Builds {
    /// Looks at the process's executable, and at the libraries whose names are a runtime's.
    fn search(
        &mut self,
        native: &mut NativeUnwinder,
        subject: &Subject<'_>,
        memory: &ProcessMemory<'_>,
        batch: &mut Batch,
    ) -> Option<Box<Attached>> {
        let Subject { stack, process, now, .. } = *subject;
        self.languages.first()?;
        let is_likely =
            |mapping: &&Arc<Mapping>| mapping.region.inode != 0 && is_likely_library(&mapping.region);
        for mapping in
            process.mapping(stack.task.code_start).into_iter().chain(process.mappings().filter(is_likely))
        {
            let Some((binary, bias)) = native.binary(mapping, memory) else { continue };
            if !self.known.contains(binary.serial) {
                let look = || binary.paged(&native.pages, |elf| Build::of(&binary, elf));
                let (Some(build), false) = attempt(look) else { continue };
                self.known.entry(binary.serial, now, || build.map(Rc::new));
            }
            let build = self.known.entry(binary.serial, now, || None).clone();
            let Some(build) = build.filter(|build| self.languages.contains(&build.kind.language)) else {
                continue;
            };
            if self.reported.len() < MAX_FOUND && self.reported.insert(build.found.clone()) {
                batch.runtimes.push(build.found.clone());
            }
            if build.found.supported {
                return Some(Attached::new(build, bias).into());
            }
        }
        None
    }
}
