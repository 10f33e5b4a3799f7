//! The files in which a probe has uprobes, each with its guard.

use std::{collections::BTreeMap, io::ErrorKind, path::PathBuf};

use anyhow::Result;
use pilotlight_bpf::probe::Scope;

use super::{programs::Programs, roots::Found, sites::Plan};
use crate::{
    binary::Elf,
    collect::breakpoints::{Guard, Leased},
    files::{About, attempt},
    host::Host,
};

/// Tells files apart without their device, which differs for each overlay mount of one file.
/// Placing the same uprobes twice would count each call twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    content: (u64, u64, (i64, u32)),
    changed: (i64, u32),
}

impl From<&About> for Identity {
    fn from(about: &About) -> Self {
        Self { content: (about.inode, about.size, about.modified), changed: about.changed }
    }
}

/// A file that carries uprobes.
pub struct Probed {
    pub guard: Guard,
    path: PathBuf,
    /// As of the last look.
    pub about: About,
    pub offsets: Vec<u64>,
    scope: Scope,
    pub symbols: Vec<String>,
    /// When its uprobes were in place, and when it was last known to be in use, by the host's clock.
    pub placed: u64,
    pub used: u64,
    /// The process that was last found to have it mapped.
    user: Option<u32>,
}

impl Probed {
    pub fn is(&self, other: &About) -> bool {
        Identity::from(&self.about).content == Identity::from(other).content
            && (self.about.changed == other.changed || self.about.device == other.device)
    }

    /// Whether any process has a file with its inode number mapped.
    pub fn is_mapped(&mut self, host: &Host) -> bool {
        let has_it = |pid: &u32| host.mapped_inodes(*pid).any(|inode| inode == self.about.inode);
        self.user = self.user.filter(has_it).or_else(|| host.pids().find(has_it));
        self.user.is_some()
    }

    /// Whether its content has changed, or is about to.
    pub fn is_spoilt(&mut self) -> bool {
        self.guard.file.intact().map(|now| self.about = now).is_none()
    }
}

/// What came of trying a file.
pub enum Placing {
    /// It has its uprobes; or it has changed or not answered, and is for the next search.
    Done,
    /// It is being written.
    Later,
}

/// Some files, by the ids that the programs know them by.
#[derive(Default)]
pub struct Placed(BTreeMap<u64, Probed>);

impl Placed {
    pub fn files(&self) -> impl ExactSizeIterator<Item = &Probed> {
        self.0.values()
    }

    /// Leases a file, and gives it the uprobes that `plan` finds in it, if any. `plan` also says whether the file
    /// copies its code.
    pub fn place(
        &mut self,
        Found { located, path, .. }: &Found,
        programs: &Programs,
        room: usize,
        plan: impl FnOnce(&Elf) -> Result<(Plan, bool)>,
    ) -> Result<Placing> {
        let file = match Leased::take(located) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Placing::Later),
            file => file?,
        };
        let elf = Elf::from_source(file.source())?.within(room);
        let (planned, is_partial) = attempt(|| plan(&elf));
        let (plan, copies_its_code) = planned?;
        let Some(about) = file.intact().filter(|_| !is_partial) else { return Ok(Placing::Done) };
        if !plan.sites.is_empty() {
            let mut guard = Guard::new(&programs.context, file, &elf, copies_its_code)?;
            let (offsets, scope) =
                (plan.sites.iter().map(|site| site.offset).collect(), guard.scope(&programs.context));
            let id = programs.add_file(guard.file.descriptor()?, &plan, scope.clone())?;
            let (path, symbols, now) =
                (path.clone(), plan.symbols.clone(), programs.context.host.clock.now());
            self.0.insert(
                id,
                Probed { guard, path, about, offsets, scope, symbols, placed: now, used: now, user: None },
            );
        }
        Ok(Placing::Done)
    }

    /// Moves the breakpoints to the processes that are to have them, and takes them out of the files where they do
    /// harm. Returns those, each with the cause.
    pub fn guard(&mut self, programs: &Programs) -> Vec<(Identity, String)> {
        let mut refused = Vec::new();
        self.0.retain(|&id, probed| {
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
        refused
    }

    /// Takes the uprobes out of the files that are over, and says whether there were any.
    pub fn release(&mut self, programs: &Programs, mut is_over: impl FnMut(&mut Probed) -> bool) -> bool {
        let before = self.0.len();
        self.0.retain(|id, probed| is_over(probed).then(|| programs.remove_file(*id)).is_none());
        self.0.len() < before
    }
}
