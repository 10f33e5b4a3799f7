//! Finds the file that holds a function's line tables.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::{
    binary::Root,
    binary::{Elf, debug},
    net,
};

/// Where to look for line tables.
#[derive(Clone, Debug, Default)]
pub struct DebugSearch {
    /// A debug file, or a folder of them, that the user named.
    pub given: Option<PathBuf>,
    /// debuginfod servers.
    pub servers: Vec<String>,
    /// Whether line tables are left unused even where they exist.
    pub blocks_only: bool,
}

/// pilotlight's own root, and the host's, which differs in a container.
pub fn roots() -> [Root; 2] {
    [Root::own(), Root::of_process(1)]
}

/// Opens an ELF file in the first of the [`roots`] that has one there which is `right`.
pub fn open_anywhere(path: &Path, right: impl Fn(&Elf) -> bool) -> Option<Elf> {
    roots().iter().find_map(|root| Elf::from_file(root.open(path).ok()?).ok().filter(&right))
}

impl DebugSearch {
    /// The debug file of `elf`, which lies at `path`: it may be `elf` itself. `usual` are more
    /// paths to try. A file that the user named and that is of another build is an error.
    pub(super) fn find(&self, elf: &Elf, path: &Path, usual: &[PathBuf]) -> Result<Option<Elf>> {
        let folders: Vec<_> =
            self.given.iter().filter(|given| given.is_dir()).flat_map(std::path::absolute).collect();
        if let Some(given) = self.given.as_ref().filter(|_| folders.is_empty()) {
            return given_file(elf, path, given).map(Some);
        } else if debug::has_dwarf(elf) {
            return Ok(Some(elf.clone()));
        }
        let same_build = |other: &Elf| !elf.build_id.is_empty() && other.build_id == elf.build_id;
        let found = debug::find(elf, path, &roots(), &folders).map(|found| found.elf);
        let found = found.or_else(|| {
            usual
                .iter()
                .find_map(|path| open_anywhere(path, |other| same_build(other) && debug::has_dwarf(other)))
        });
        if found.as_ref().is_some_and(debug::has_dwarf) || self.servers.is_empty() || elf.build_id.is_empty()
        {
            return Ok(found);
        }
        let downloaded =
            debug::download(&elf.build_id, &self.servers, net::download).unwrap_or_else(|error| {
                eprintln!("pilotlight: no debug file from debuginfod: {error:#}");
                None
            });
        Ok(downloaded.or(found))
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
        let linked = debug::find(elf, &given, &[Root::own()], &[]).is_some_and(|found| found.path == given);
        ensure!(
            linked || (text(elf).is_some() && text(elf) == text(&candidate)),
            "{} may be from another build: {} has no build ID, and neither its debuglink nor its code matches",
            given.display(),
            path.display(),
        );
    }
    Ok(candidate)
}
