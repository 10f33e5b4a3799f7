//! Follows the files that a probe's `binary` names, on the host and in containers.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use pilotlight_bpf::probe::Scope;

use super::{
    Down,
    programs::Programs,
    roots::{Found, Roots},
    sites,
};
use crate::{
    binary::Elf,
    collect::breakpoints::{Guard, Leased, copies_its_code},
    files::{About, attempt},
    host::Host,
    model::SECOND,
    symbols::debug_file,
};

/// The most files that one probe is placed in.
const MAX_FILES: usize = 64;
/// How often containers are searched. pilotlight's own root is looked at each time that the probe is followed.
const SEARCH_INTERVAL: u64 = 5 * SECOND;

/// Tells files apart without their device, which differs for each overlay mount of one file.
/// Placing the same uprobes twice would count each call twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    content: (u64, u64, (i64, u32)),
    changed: (i64, u32),
}

impl From<&About> for Identity {
    fn from(about: &About) -> Self {
        Self { content: (about.inode, about.size, about.modified), changed: about.changed }
    }
}

/// A file that carries uprobes.
struct Probed {
    guard: Guard,
    path: PathBuf,
    /// As of the last look.
    about: About,
    offsets: Vec<u64>,
    scope: Scope,
    symbols: Vec<String>,
    ends_at_jump: bool,
    /// The process that was last found to have it mapped.
    user: Option<u32>,
}

impl Probed {
    fn is(&self, other: &About) -> bool {
        Identity::from(&self.about).content == Identity::from(other).content
            && (self.about.changed == other.changed || self.about.device == other.device)
    }

    /// Whether any process has a file with its inode number mapped.
    fn is_mapped(&mut self, host: &Host) -> bool {
        let has_it = |pid: &u32| host.mapped_inodes(*pid).any(|inode| inode == self.about.inode);
        self.user = self.user.filter(has_it).or_else(|| host.pids().find(has_it));
        self.user.is_some()
    }
}

/// The files of one probe.
pub struct Binaries {
    path: PathBuf,
    function: String,
    probed: BTreeMap<u64, Probed>,
    /// Files that cannot be probed, and why. They are not read again until they change.
    refused: BTreeMap<Identity, String>,
    next_id: u64,
    own_file: Option<Identity>,
    /// When the containers were last searched, by the host's clock.
    searched: Option<u64>,
}

impl Binaries {
    /// Has found nothing yet.
    pub fn new(path: &Path, function: &str) -> Self {
        let (path, function) = (path.to_owned(), function.to_owned());
        Self {
            path,
            function,
            probed: BTreeMap::new(),
            refused: BTreeMap::new(),
            next_id: 0,
            own_file: None,
            searched: None,
        }
    }

    /// Probes the files that have appeared, and lets go of those that nothing can run any more. Planning
    /// for one file may take `room` bytes.
    pub fn follow(&mut self, roots: &Roots, programs: &Programs, room: usize) {
        self.release(programs, |probed| probed.guard.file.intact().map(|now| probed.about = now).is_none());
        let (own, host) = (Roots::in_own(&self.path), &programs.context.host);
        let (own_file, now) = (own.as_ref().map(|own| Identity::from(&own.located.about)), host.clock.now());
        if own_file == self.own_file && self.searched.is_some_and(|time| now - time < SEARCH_INTERVAL) {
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
                || self.probed.values().any(|own| own.is(&file.located.about))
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
        let mut refused = Vec::new();
        self.probed.retain(|&id, probed| {
            let casualty = probed.guard.casualty(&programs.context, &probed.offsets);
            let Some(cause) = casualty.or_else(|| {
                let scope = probed.guard.scope(&programs.context);
                let is_new = std::mem::replace(&mut probed.scope, scope.clone()) != scope;
                is_new.then(|| programs.set_scope(id, scope))?.err().map(|error| error.to_string())
            }) else {
                return true;
            };
            programs.remove_file(id);
            tracing::error!("{}: {cause}", probed.path.display());
            refused.push((Identity::from(&probed.about), format!("{}: {cause}", probed.path.display())));
            false
        });
        self.refused.extend(refused);
    }

    /// Whether any file carries breakpoints.
    pub fn is_placed(&self) -> bool {
        !self.probed.is_empty()
    }

    /// The symbols that are probed, or why none is.
    pub fn outcome(&self) -> Result<Vec<String>, Down> {
        let symbols: BTreeSet<_> =
            self.probed.values().flat_map(|probed| probed.symbols.iter().cloned()).collect();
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
        let mut warnings: Vec<String> =
            self.refused.values().take(3).map(|error| format!("not in every copy: {error}")).collect();
        if self.probed.values().any(|probed| probed.ends_at_jump) {
            warnings.push(
                "a call that ends by jumping through a pointer or to another file is timed up to that jump"
                    .into(),
            );
        }
        warnings
            .extend(self.probed.values().flat_map(|probed| probed.guard.warnings()).collect::<BTreeSet<_>>());
        warnings
    }

    fn release(&mut self, programs: &Programs, mut is_over: impl FnMut(&mut Probed) -> bool) {
        self.probed.retain(|&id, probed| {
            let is_over = is_over(probed);
            if is_over {
                programs.remove_file(id);
                self.searched = None;
            }
            !is_over
        });
    }

    fn probe(
        &mut self,
        Found { located, path, root }: &Found,
        programs: &Programs,
        room: usize,
    ) -> Result<()> {
        if self.probed.len() >= MAX_FILES {
            bail!("the probe is in {MAX_FILES} files already");
        }
        let file = match Leased::take(located) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.searched = None;
                return Ok(());
            }
            file => file?,
        };
        let elf = Elf::from_source(file.source())?.within(room);
        let plan_by = |names: &Elf| {
            anyhow::Ok((sites::plan(&elf, names, &self.function)?, copies_its_code(&elf, names)))
        };
        let (planned, is_partial) = attempt(|| {
            plan_by(&elf).or_else(|error| {
                plan_by(&debug_file::find(&elf, path, std::slice::from_ref(root), &[]).ok_or(error)?.elf)
            })
        });
        let (plan, copies_its_code) = planned?;
        let Some(about) = file.intact().filter(|_| !is_partial) else { return Ok(()) };
        let mut guard = Guard::new(&programs.context, file, &elf, copies_its_code)?;
        let (offsets, scope) =
            (plan.sites.iter().map(|site| site.offset).collect(), guard.scope(&programs.context));
        programs.add_file(self.next_id, guard.file.descriptor()?, plan.sites, scope.clone())?;
        let (symbols, ends_at_jump, path) = (plan.symbols, plan.ends_at_jump, path.clone());
        self.probed.insert(
            self.next_id,
            Probed { guard, path, about, offsets, scope, symbols, ends_at_jump, user: None },
        );
        self.next_id += 1;
        Ok(())
    }
}
