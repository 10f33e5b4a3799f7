//! Which files hold a runtime, and of which version.

use std::{cell::RefCell, collections::BTreeSet, fmt, ops::Range, sync::Arc};

use pilotlight_bpf::process_log::Region;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::{ALL, Folding, Kind};
use crate::{
    arch::{Code, Flow},
    binary::{Elf, unwind::Extents},
    files::attempt,
    host::{
        Host,
        files::{Binary, locate_mapped},
        processes::parse_executable,
    },
    model::{
        Language, Module, ModuleKind,
        text::{is_among, printable},
    },
};

/// Interpreters' main functions have a quarter of this.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;
const MAX_FUNCTIONS: usize = 64;

/// A runtime that some process runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Found {
    pub runtime: Language,
    pub version: String,
    /// Its file, as the process sees it.
    pub path: String,
    /// Whether its functions are named.
    pub supported: bool,
}

/// One file that holds a runtime, and what has been looked up in it.
pub(super) struct Build {
    pub kind: &'static Kind,
    pub binary: Arc<Binary>,
    pub found: Found,
    /// That of the runtime's frames.
    pub module: Arc<Module>,
    pub folding: Arc<Folding>,
    symbols: RefCell<FxHashMap<&'static str, Option<Range<u64>>>>,
    functions: RefCell<FxHashMap<u64, Vec<Range<u64>>>>,
}

impl Found {
    fn in_file(elf: &Elf, path: &str) -> Option<(&'static Kind, Self)> {
        let kind = *ALL.iter().find(|kind| elf.export(kind.marker).is_some())?;
        let version = (kind.version)(elf).unwrap_or_else(|| "unknown".into());
        let supported = kind.versions.contains(&&*version);
        Some((kind, Self { runtime: kind.language, version, path: path.into(), supported }))
    }
}

impl fmt::Display for Found {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { version, path, .. }, kind) = (self, ALL[self.runtime as usize]);
        write!(out, "{} {version} ({path})", kind.title)?;
        if !self.supported {
            write!(out, " has only native frames; the supported versions are {}", kind.versions.join(", "))?;
        }
        Ok(())
    }
}

impl Build {
    /// `None` if the file holds no runtime.
    pub fn of(binary: &Arc<Binary>, elf: &Elf) -> Option<Self> {
        let (kind, found) = Found::in_file(elf, &binary.module.path)?;
        let name = format!("[{}]", kind.language.name());
        let module = Module::without_file(&name, ModuleKind::Runtime(kind.language));
        let (symbols, functions) = Default::default();
        Some(Self {
            kind,
            binary: binary.clone(),
            found,
            module,
            folding: Folding::new(kind, binary.module.clone()).into(),
            symbols,
            functions,
        })
    }

    /// The index of its version among its kind's.
    pub fn version(&self) -> Option<usize> {
        self.kind.versions.iter().position(|known| *known == self.found.version)
    }

    /// See [`super::Target::symbol`]; but the addresses are the file's.
    pub fn symbol(&self, name: &'static str) -> Option<Range<u64>> {
        if let Some(known) = self.symbols.borrow().get(name) {
            return known.clone();
        }
        let section = |elf: &Elf| {
            elf.section(name).and_then(|own| Some(own.address..own.address.checked_add(own.size)?))
        };
        let elf = self.binary.open()?;
        let (found, is_stalled) =
            attempt(|| if name.starts_with('.') { section(&elf) } else { elf.export(name) });
        self.symbols.borrow_mut().extend((!is_stalled).then(|| (name, found.clone())));
        found
    }

    /// See [`super::Target::function`]; likewise.
    pub fn function(&self, address: u64) -> Vec<Range<u64>> {
        let mut known = self.functions.borrow_mut();
        if let Some(parts) = known.get(&address) {
            return parts.clone();
        }
        let Some(elf) = self.binary.open() else { return Vec::new() };
        let (parts, is_stalled) = attempt(|| parts_of(&elf, address).unwrap_or_default());
        if !is_stalled && known.len() < MAX_FUNCTIONS {
            known.insert(address, parts.clone());
        }
        parts
    }
}

fn parts_of(elf: &Elf, address: u64) -> Option<Vec<Range<u64>>> {
    let mut extents = Extents::of(elf);
    let own = extents.around(elf, address)?;
    let bytes = elf.read_at(own.start, (own.end - own.start).min(MAX_FUNCTION_BYTES)).ok()?;
    // A compiler branches to no other function.
    let branch = |flow| if let Flow::Branch { target, .. } = flow { Some(target) } else { None };
    let code = Code::decode(&[(own.start, bytes)]).ok();
    let exit = code.and_then(|code| code.exits().find_map(|exit| branch(exit.flow)));
    Some([own].into_iter().chain(exit.and_then(|exit| extents.around(elf, exit))).collect())
}

/// Whether a mapping's name says that it may hold a runtime.
pub(super) fn is_likely_library(region: &Region) -> bool {
    let name = region.path.rsplit(|&byte| byte == b'/').next().and_then(|name| str::from_utf8(name).ok());
    name.is_some_and(|name| ALL.iter().any(|kind| is_among(kind.libraries, name)))
}

/// The runtimes of the processes that run now. This reads their files, and nothing of their memory.
pub fn survey(host: &Host) -> BTreeSet<Found> {
    let (mut seen, mut found) = (FxHashSet::default(), BTreeSet::new());
    for pid in host.pids() {
        let Some(program) = host.program_of(pid) else { continue };
        let lines = host.maps(pid).into_iter().flatten().map_while(Result::ok);
        let regions = lines.filter_map(|line| parse_executable(&line));
        for region in regions.filter(|region| *region.path == *program || is_likely_library(region)) {
            let file = seen.insert((region.device, region.inode)).then(|| locate_mapped(host, &region, pid));
            let elf = file.flatten().and_then(|file| Elf::from_file(file.open().ok()?).ok());
            found.extend(elf.and_then(|elf| Some(Found::in_file(&elf, &printable(&region.path))?.1)));
        }
    }
    found
}
