//! Finds the separate file that holds a binary's symbols and lines.

use std::path::{Path, PathBuf};

use super::debuginfod::download_path;
use crate::{
    binary::{Elf, dwarf::has_dwarf},
    files::Root,
};

const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";
/// Without a build ID, each candidate is read whole.
const MAX_CHECKSUMS: usize = 4;

/// A separate debug file, and where it was found.
pub struct DebugFile {
    pub elf: Elf,
    pub root: Root,
    pub path: PathBuf,
}

/// Looks for the debug file of `elf`, which lies at `path`, by build ID and by debuglink in each of
/// `roots`; then in `extra_dirs` and among earlier downloads. A file of another build is passed over.
pub fn find(elf: &Elf, path: &Path, roots: &[Root], extra_dirs: &[PathBuf]) -> Option<DebugFile> {
    let link = elf.debuglink();
    let by_id = |dir: &Path| path_by_id(dir, &elf.build_id);
    let linked = |dir: &Path| link.as_ref().map(|(name, _)| dir.join(name));
    let folder = path.parent().unwrap_or(path);
    let mirrored = Path::new(SYSTEM_DEBUG_DIR).join(folder.strip_prefix("/").unwrap_or(folder));
    let usual =
        [by_id(SYSTEM_DEBUG_DIR.as_ref()), linked(folder), linked(&folder.join(".debug")), linked(&mirrored)];
    let own = Root::own();
    let in_roots = roots.iter().flat_map(|root| usual.iter().map(move |path| (root, path.clone())));
    let extra =
        extra_dirs.iter().flat_map(|dir| [by_id(dir), linked(dir)]).chain([download_path(&elf.build_id)]);
    let mut summed = Vec::new();
    in_roots.chain(extra.map(|path| (&own, path))).find_map(|(root, path)| {
        let path = path?;
        let file = root.open(&path).ok()?;
        let (about, candidate) = (file.about, Elf::from_file(file).ok()?.within(elf.room));
        let same_build = match &link {
            Some((_, checksum)) if elf.build_id.is_empty() => {
                let is_new = summed.len() < MAX_CHECKSUMS && !summed.contains(&about);
                summed.extend(is_new.then_some(about));
                is_new && candidate.checksum() == Some(*checksum)
            }
            _ => candidate.build_id == elf.build_id,
        };
        let useful = candidate.section(".symtab").is_some() || has_dwarf(&candidate);
        (same_build && useful).then(|| DebugFile { elf: candidate, root: root.clone(), path })
    })
}

/// Looks for the `dwz` supplement of a file with DWARF that lies at `path`: by the path that it gives, and by build ID.
pub fn supplement(elf: &Elf, path: &Path, roots: &[Root], extra_dirs: &[PathBuf]) -> Option<Elf> {
    let (link, build_id) = elf.supplement_link()?;
    let usual =
        [path.parent().map(|folder| folder.join(&link)), path_by_id(SYSTEM_DEBUG_DIR.as_ref(), &build_id)];
    let (own, by_name) = (Root::own(), |dir: &Path| Some(dir.join(link.file_name()?)));
    let in_roots = roots.iter().flat_map(|root| usual.iter().map(move |path| (root, path.clone())));
    let extra = extra_dirs.iter().flat_map(|dir| [path_by_id(dir, &build_id), by_name(dir)]);
    in_roots.chain(extra.map(|path| (&own, path))).find_map(|(root, path)| {
        Elf::from_file(root.open(&path?).ok()?).ok().filter(|candidate| candidate.build_id == build_id)
    })
}

fn path_by_id(dir: &Path, build_id: &str) -> Option<PathBuf> {
    let (first, rest) = build_id.split_at_checked(2)?;
    Some(dir.join(format!(".build-id/{first}/{rest}.debug")))
}
