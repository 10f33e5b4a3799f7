//! Debug files: where they are found, and the DWARF in them.

use std::{
    env, fs,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use gimli::{EndianArcSlice, LittleEndian, SectionId};

use super::{
    Elf, demangle,
    source::{number, until_nul},
};
use crate::{
    binary::Root,
    model::{Line, text::printable},
};

const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";
const MAX_DOWNLOAD_BYTES: u64 = 1 << 30;
/// Past this, the oldest downloads are deleted before the next one.
const MAX_CACHE_BYTES: u64 = 2 << 30;
const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(300);
const MAX_INLINED: usize = 32;

/// How DWARF is read.
pub type Reader = EndianArcSlice<LittleEndian>;

/// A separate debug file, and where it was found.
pub struct DebugFile {
    pub elf: Elf,
    pub root: Root,
    pub path: PathBuf,
}

/// Looks for the debug file of `elf`, which lies at `path`, by build ID and by debuglink in each of
/// `roots`; then in `extra_dirs` and among earlier downloads. A file of another build is passed over.
pub fn find(elf: &Elf, path: &Path, roots: &[Root], extra_dirs: &[PathBuf]) -> Option<DebugFile> {
    let link = debuglink(elf);
    let by_id = |dir: &Path| {
        let (first, rest) = elf.build_id.split_at_checked(2)?;
        Some(dir.join(format!(".build-id/{first}/{rest}.debug")))
    };
    let linked = |dir: &Path| link.as_ref().map(|(name, _)| dir.join(name));
    let folder = path.parent().unwrap_or(path);
    let mirrored = Path::new(SYSTEM_DEBUG_DIR).join(folder.strip_prefix("/").unwrap_or(folder));
    let usual =
        [by_id(SYSTEM_DEBUG_DIR.as_ref()), linked(folder), linked(&folder.join(".debug")), linked(&mirrored)];
    let own = Root::own();
    let in_roots = roots.iter().flat_map(|root| usual.iter().map(move |path| (root, path.clone())));
    let extra =
        extra_dirs.iter().flat_map(|dir| [by_id(dir), linked(dir)]).chain([download_path(&elf.build_id)]);
    in_roots.chain(extra.map(|path| (&own, path))).find_map(|(root, path)| {
        let path = path?;
        let candidate = Elf::from_file(root.open(&path).ok()?).ok()?;
        let same_build = match &link {
            Some((_, checksum)) if elf.build_id.is_empty() => crc(&candidate) == Some(*checksum),
            _ => candidate.build_id == elf.build_id,
        };
        let useful = candidate.section(".symtab").is_some() || has_dwarf(&candidate);
        (same_build && useful).then(|| DebugFile { elf: candidate, root: root.clone(), path })
    })
}

fn debuglink(elf: &Elf) -> Option<(String, u32)> {
    let link = elf.section_data(elf.section(".gnu_debuglink").filter(|link| link.size < 4096)?).ok()?;
    let name = until_nul(&link);
    let checksum = number::<4>(&link, (name.len() + 1).next_multiple_of(4))? as u32;
    Some((str::from_utf8(name).ok().filter(|name| !name.contains('/'))?.to_owned(), checksum))
}

fn crc(elf: &Elf) -> Option<u32> {
    let mut sum = crc32fast::Hasher::new();
    for piece in elf.source.pieces(0, elf.source.size().min(MAX_DOWNLOAD_BYTES), 1) {
        sum.update(&piece.ok()?);
    }
    Some(sum.finalize())
}

/// systemd's `CacheDirectory`, or else the user's cache.
fn download_dir() -> Option<PathBuf> {
    let from = |name, below| env::var_os(name).map(|dir| Path::new(&dir).join(below));
    from("CACHE_DIRECTORY", "debuginfod")
        .or(from("XDG_CACHE_HOME", "pilotlight/debuginfod"))
        .or(from("HOME", ".cache/pilotlight/debuginfod"))
}

fn download_path(build_id: &str) -> Option<PathBuf> {
    download_dir().filter(|_| !build_id.is_empty()).map(|dir| dir.join(build_id))
}

/// Asks debuginfod `servers` for a debug file, with `fetch` (as `net::download`), and keeps it where
/// [`find`] looks. It blocks. `None` if no server has the file.
pub fn download(
    build_id: &str,
    servers: &[String],
    fetch: impl Fn(&str, &mut fs::File, u64, Duration) -> Result<bool>,
) -> Result<Option<Elf>> {
    ensure!(!build_id.is_empty(), "the file has no build ID");
    let dir = download_dir().context("no folder for downloads; set XDG_CACHE_HOME")?;
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&dir)
        .with_context(|| format!("cannot create {}", dir.display()))?;
    prune(&dir)?;
    let (path, partial) = (dir.join(build_id), dir.join(format!("{build_id}.{}", std::process::id())));
    let mut outcome = Ok(None);
    for server in servers {
        let url = format!("{}/buildid/{build_id}/debuginfo", server.trim_end_matches('/'));
        let attempt = || {
            if !fetch(&url, &mut fs::File::create(&partial)?, MAX_DOWNLOAD_BYTES, DOWNLOAD_DEADLINE)? {
                return Ok(None);
            }
            let elf = Elf::open(&partial)?;
            ensure!(elf.build_id == build_id, "debuginfod answered with a file of another build");
            fs::rename(&partial, &path)?;
            Ok(Some(elf))
        };
        let result = attempt();
        let _ = fs::remove_file(&partial);
        match result {
            Ok(None) => {}
            Ok(found) => return Ok(found),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

fn prune(dir: &Path) -> Result<()> {
    let describe = |entry: fs::DirEntry| {
        let file = entry.metadata().ok()?;
        Some((file.modified().ok()?, file.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(dir)?.filter_map(|entry| describe(entry.ok()?)).collect();
    files.sort();
    let mut kept = 0;
    for (_, size, path) in files.iter().rev() {
        kept += size;
        if kept > MAX_CACHE_BYTES {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Whether the file has line tables of its own.
pub fn has_dwarf(elf: &Elf) -> bool {
    elf.section(".debug_info").is_some() && elf.section(".debug_line").is_some()
}

/// The sections that lead from an address to its lines and inlined functions.
const LINE_SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// The memory that [`load_dwarf`] would take.
pub fn dwarf_bytes(elf: &Elf) -> u64 {
    let sections = LINE_SECTIONS.iter().filter_map(|id| elf.section(id.name()));
    sections.fold(0, |sum: u64, section| sum.saturating_add(elf.section_size(section).unwrap_or(0)))
}

/// Reads the DWARF of a linked file into memory, without locations and macros.
pub fn load_dwarf(elf: &Elf) -> Result<gimli::Dwarf<Reader>> {
    gimli::Dwarf::load(|id| {
        let section = elf.section(id.name()).filter(|_| LINE_SECTIONS.contains(&id));
        let data = section.map(|section| elf.section_data(section)).transpose()?;
        Ok(Reader::new(data.unwrap_or_default().into(), LittleEndian))
    })
}

/// Inlined functions, files and lines by address.
pub struct LineTables(addr2line::Context<Reader>);

impl LineTables {
    /// Loads the file's DWARF.
    pub fn read(elf: &Elf) -> Result<Self> {
        Ok(Self(addr2line::Context::from_dwarf(load_dwarf(elf)?)?))
    }

    /// The functions at `address`, the innermost first. One without a name has an empty one.
    pub fn lines(&self, address: u64) -> Result<Vec<Line>> {
        let mut frames = self.0.find_frames(address).skip_all_loads()?;
        let mut lines = Vec::new();
        while let Some(frame) = frames.next()? {
            if lines.len() == MAX_INLINED {
                lines.pop();
            }
            let place = frame.location.as_ref();
            lines.push(Line {
                function: frame
                    .function
                    .map(|function| demangle(function.name.bytes()))
                    .unwrap_or_default()
                    .into(),
                file: place.and_then(|place| place.file).map(|file| Arc::from(printable(file.as_bytes()))),
                line: place.and_then(|place| place.line).unwrap_or(0),
            });
        }
        Ok(lines)
    }
}
