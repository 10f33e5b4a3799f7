//! Follows the files that a probe's `binary` names, on the host and in containers.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::{
    Down,
    placed::{Identity, Placed, Placing, Probed},
    programs::Programs,
    returns::Returns,
    roots::{Found, Roots},
    sites,
};
use crate::{
    binary::Elf, collect::breakpoints::copies_its_code, files::attempt, model::SECOND, symbols::debug_file,
};

/// The most files that one probe is placed in.
const MAX_FILES: usize = 64;
/// How often containers are searched. pilotlight's own root is looked at each time that the probe is followed.
const SEARCH_INTERVAL: u64 = 5 * SECOND;

/// The files of one probe.
pub struct Binaries {
    path: PathBuf,
    placed: Placed,
    returns: Returns,
    /// Files that cannot be probed, and why. They are not read again until they change.
    refused: BTreeMap<Identity, String>,
    own_file: Option<Identity>,
    /// When the containers were last searched, by the host's clock.
    searched: Option<u64>,
}

impl Binaries {
    /// Has found nothing yet.
    pub fn new(path: &Path) -> Self {
        let (placed, returns, refused) = Default::default();
        Self { path: path.to_owned(), placed, returns, refused, own_file: None, searched: None }
    }

    /// Probes the files that have appeared, and lets go of those that nothing can run any more. Planning
    /// for one file may take `room` bytes.
    pub fn follow(&mut self, roots: &Roots, programs: &Programs, room: usize) {
        self.release(programs, Probed::is_spoilt);
        let (own, host) = (Roots::in_own(&self.path), &programs.context.host);
        let (own_file, now) = (own.as_ref().map(|own| Identity::from(&own.located.about)), host.clock.now());
        let is_due =
            own_file != self.own_file || self.searched.is_none_or(|time| now - time >= SEARCH_INTERVAL);
        self.returns.release(programs, self.is_placed(), is_due);
        if !is_due {
            return;
        }
        (self.own_file, self.searched) = (own_file, Some(now));

        let mut found = BTreeMap::new();
        for file in own.into_iter().chain(roots.in_others(&self.path)) {
            found.entry(Identity::from(&file.located.about)).or_insert(file);
        }
        self.refused.retain(|identity, _| found.contains_key(identity));
        // A file that was replaced stays probed for as long as a process runs it.
        let is_named = |probed: &Probed| found.values().any(|file| probed.is(&file.located.about));
        self.release(programs, |probed| !is_named(probed) && !probed.is_mapped(host));
        for (identity, file) in found {
            if self.refused.contains_key(&identity)
                || self.placed.files().any(|own| own.is(&file.located.about))
            {
                continue;
            }
            // A file that did not answer is tried again at the next search.
            if let (Err(error), false) = attempt(|| self.probe(&file, programs, room)) {
                self.refused.insert(identity, format!("{}: {error:#}", file.path.display()));
            }
        }
    }

    /// Moves the breakpoints to the processes that are to have them, and takes them out where they do harm.
    pub fn guard(&mut self, programs: &Programs) {
        self.refused.extend(self.placed.guard(programs));
        self.returns.guard(programs);
    }

    /// Whether any file carries breakpoints.
    pub fn is_placed(&self) -> bool {
        self.placed.files().len() > 0
    }

    /// The symbols that are probed, or why none is.
    pub fn outcome(&self) -> Result<Vec<String>, Down> {
        let symbols: BTreeSet<_> =
            self.placed.files().flat_map(|probed| probed.symbols.iter().cloned()).collect();
        match self.refused.values().next() {
            _ if !symbols.is_empty() => Ok(symbols.into_iter().collect()),
            Some(error) => Err(Down::failed(error)),
            None => Err(Down::waiting(format!(
                "{} is not on the host or in any container, or is being written, or does not answer; the probe \
                 attaches when it appears",
                self.path.display()
            ))),
        }
    }

    /// The shortcomings of a probe that is up.
    pub fn warnings(&self) -> Vec<String> {
        let refused = self.refused.values().take(3).map(|error| format!("not in every copy: {error}"));
        refused
            .chain(self.placed.files().flat_map(|probed| probed.guard.warnings()).collect::<BTreeSet<_>>())
            .collect()
    }

    fn release(&mut self, programs: &Programs, is_over: impl FnMut(&mut Probed) -> bool) {
        if self.placed.release(programs, is_over) {
            self.searched = None;
        }
    }

    fn probe(&mut self, file: &Found, programs: &Programs, room: usize) -> Result<()> {
        ensure!(self.placed.files().len() < MAX_FILES, "the probe is in {MAX_FILES} files already");
        let returns = &mut self.returns;
        let plan = |elf: &Elf| {
            let plan_by = |names: &Elf| {
                anyhow::Ok((sites::plan(elf, names, &programs.entry)?, copies_its_code(elf, names)))
            };
            let debug = || debug_file::find(elf, &file.path, std::slice::from_ref(&file.root), &[]);
            let (plan, copies_its_code) =
                plan_by(elf).or_else(|error| plan_by(&debug().ok_or(error)?.elf))?;
            // The callers come first, so that no call begins that could not be seen to end.
            if !plan.jumping.is_empty() {
                returns.foresee(file, &plan.jumping, programs, room);
            }
            Ok((plan, copies_its_code))
        };
        if let Placing::Later = self.placed.place(file, programs, room, plan)? {
            self.searched = None;
        }
        Ok(())
    }
}
