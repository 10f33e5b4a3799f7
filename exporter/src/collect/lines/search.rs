//! Finds the file that holds a function's line tables.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::{
    binary::{Elf, dwarf::has_dwarf},
    files::Root,
    host::Host,
    symbols::debug_file,
};

/// Where to look for a function and its line tables.
pub struct Search<'a> {
    pub host: &'a Host,
    /// The process whose copy of a program is meant, if one is named.
    pub pid: Option<u32>,
    /// A debug file, or a folder of them, that the user named.
    pub given: Option<PathBuf>,
    /// Downloads the debug file of a build ID. It tells the user itself if that fails.
    pub download: &'a dyn Fn(&str) -> Option<Elf>,
    /// Whether line tables are left unused even where they exist.
    pub blocks_only: bool,
}

impl Search<'_> {
    /// pilotlight's own root, and the node's, which differs in a container.
    pub(super) fn roots(&self) -> [Root; 2] {
        [Root::own(), self.host.root_of(1)]
    }

    /// The first success of `attempt` in one of the roots; or else its failure in pilotlight's own.
    pub(super) fn in_any_root<T>(&self, attempt: impl Fn(&Root) -> Result<T>) -> Result<T> {
        let [own, nodes] = self.roots();
        attempt(&own).or_else(|error| attempt(&nodes).map_err(|_| error))
    }

    /// The debug file of `elf`, which lies at `path`: it may be `elf` itself. `usual` are more
    /// paths to try. A file that the user named and that is of another build is an error.
    pub(super) fn debug_file(&self, elf: &Elf, path: &Path, usual: &[PathBuf]) -> Result<Option<Elf>> {
        let folders: Vec<_> =
            self.given.iter().filter(|given| given.is_dir()).flat_map(std::path::absolute).collect();
        if let Some(given) = self.given.as_ref().filter(|_| folders.is_empty()) {
            return given_file(elf, path, given).map(Some);
        } else if has_dwarf(elf) {
            return Ok(Some(elf.clone()));
        }
        let found = debug_file::find(elf, path, &self.roots(), &folders).map(|found| found.elf);
        if elf.build_id.is_empty() {
            return Ok(found);
        }
        let in_roots = |path: &PathBuf| {
            let mut files =
                self.roots().into_iter().filter_map(|root| Elf::from_file(root.open(path).ok()?).ok());
            files.find(|other| other.build_id == elf.build_id && has_dwarf(other))
        };
        let found = found.or_else(|| usual.iter().find_map(in_roots));
        if found.as_ref().is_some_and(has_dwarf) {
            return Ok(found);
        }
        Ok((self.download)(&elf.build_id).or(found))
    }
}

fn given_file(elf: &Elf, path: &Path, given: &Path) -> Result<Elf> {
    let candidate = Elf::open(given)?;
    let shown = |id: &str| if id.is_empty() { "none".to_owned() } else { id.to_owned() };
    ensure!(
        candidate.build_id == elf.build_id,
        "{} is from another build: its build ID is {}, and that of {} is {}",
        given.display(),
        shown(&candidate.build_id),
        path.display(),
        shown(&elf.build_id),
    );
    if elf.build_id.is_empty() {
        let text = |file: &Elf| file.section_data(file.section(".text")?).ok();
        let given = std::path::absolute(given)?;
        let linked =
            debug_file::find(elf, &given, &[Root::own()], &[]).is_some_and(|found| found.path == given);
        ensure!(
            linked || (text(elf).is_some() && text(elf) == text(&candidate)),
            "{} may be from another build: {} has no build ID, and neither its debuglink nor its code matches",
            given.display(),
            path.display(),
        );
    }
    Ok(candidate)
}
