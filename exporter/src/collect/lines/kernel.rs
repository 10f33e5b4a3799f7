//! A function of the running kernel, or of a loaded module.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use object::{LittleEndian as LE, elf, read::elf::NoteIterator};
use pilotlight_bpf::probe::attach::has_kprobes;

use super::{
    DebugSearch,
    debug_file::open_anywhere,
    dwarf::{DebugInfo, Positions},
    inlined,
    module_file::{self, Placed},
    program::own_parts,
    subject::{Part, Subject},
    symbols::{Symbol, Symbols},
};
use crate::{
    binary::{
        Elf, Layout, Source,
        code::{Code, Flow},
    },
    model::text::did_you_mean,
    symbols::kernel::each_symbol,
};

/// The kernel's symbols have no size: a function reaches to the next symbol, or this far.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
/// No code has this many zeros in a row; the gap after a module's last function has.
const GAP: [u8; 24] = [0; 24];
const INT3: u8 = 0xcc;
const MAX_INSTRUCTION_BYTES: usize = 15;

/// The running kernel or one of its modules.
struct Running<'a> {
    module: Option<&'a str>,
    release: String,
    build_id: String,
    /// The address of the kernel's `.text`.
    text: u64,
    own: Symbols,
    all: Symbols,
    /// The module that has the wanted function, if that is not this one.
    elsewhere: Option<String>,
}

pub fn find(module: Option<&str>, function: &str, search: &DebugSearch) -> Result<Subject> {
    ensure!(
        has_kprobes(),
        "this kernel has no kprobes (CONFIG_KPROBE_EVENTS), so the lines of its functions cannot be timed; \
         those of programs and libraries can"
    );
    let running = Running::read(module, function)?;
    let parts = running.own.parts(function)?;
    if let (None, Some(target)) = (parts.first(), &running.elsewhere) {
        bail!("{} has no function {function}; the TARGET {target} has", running.name());
    }
    let debug = running.debug_info(search)?;
    if parts.is_empty() {
        let holders = debug.map(|debug| inlined::holders(&debug, function)).unwrap_or_default();
        return Err(running.own.missing(function, &running.name(), &holders));
    }
    let mut subject = Subject::decode(own_parts(running.read_code(parts, debug.as_ref())?))?;
    subject.name_callees(|_, _, target| running.all.name_at(target?));
    subject.positions =
        debug.filter(|_| !search.blocks_only).and_then(|debug| Positions::read(&debug, &subject.code));
    Ok(subject)
}

impl<'a> Running<'a> {
    fn read(module: Option<&'a str>, function: &str) -> Result<Self> {
        let notes = match module {
            Some(module) => {
                let loaded = fs::read_to_string("/proc/modules").unwrap_or_default();
                let mut names = loaded.lines().filter_map(|line| line.split(' ').next());
                let near = did_you_mean(module, names.clone());
                ensure!(
                    names.any(|name| name == module),
                    "no module {module} is loaded (a built-in one is part of `kernel`){near}"
                );
                format!("/sys/module/{module}/notes/.note.gnu.build-id")
            }
            None => "/sys/kernel/notes".into(),
        };
        let (mut starts, mut functions, mut text, mut elsewhere) = (Vec::new(), Vec::new(), 0, None);
        each_symbol(&crate::host::Host::own(), |symbol| {
            starts.push(symbol.address);
            if symbol.name == "_stext" {
                text = symbol.address;
            } else if symbol.is_function() {
                if symbol.name == function && symbol.module != module {
                    elsewhere =
                        Some(symbol.module.map_or("kernel".into(), |other| format!("module:{other}")));
                }
                let named = Symbol { address: symbol.address, name: symbol.name.to_owned(), size: 0 };
                functions.push((named, symbol.module == module));
            }
        })
        .context("cannot read /proc/kallsyms")?;
        ensure!(
            text != 0,
            "the kernel hides its addresses; run as root with CAP_SYSLOG, and kernel.kptr_restrict below 2"
        );
        starts.sort_unstable();
        for (symbol, _) in &mut functions {
            let next = starts.get(starts.partition_point(|&start| start <= symbol.address));
            symbol.size = next.map_or(u64::MAX, |next| next - symbol.address).min(MAX_FUNCTION_BYTES);
        }
        Ok(Self {
            module,
            release: fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned(),
            build_id: build_id(&fs::read(notes).unwrap_or_default()).unwrap_or_default(),
            text,
            own: Symbols::new(
                functions.iter().filter(|(_, own)| *own).map(|(symbol, _)| symbol.clone()).collect(),
            ),
            all: Symbols::new(functions.into_iter().map(|(symbol, _)| symbol).collect()),
            elsewhere,
        })
    }

    fn name(&self) -> String {
        self.module.map_or("the running kernel".into(), |module| format!("the loaded module {module}"))
    }

    /// Where distributions and kernel builds put a debug file, other than under its build ID.
    fn usual_debug_paths(&self) -> Vec<PathBuf> {
        let release = &self.release;
        let paths = match self.module.map(|module| module_file::locate(release, module)) {
            None => vec![
                format!("/usr/lib/debug/boot/vmlinux-{release}"),
                format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
                format!("/lib/modules/{release}/build/vmlinux"),
                format!("/boot/vmlinux-{release}"),
            ],
            Some(None) => Vec::new(),
            Some(Some(path)) => {
                let stem = path.rsplit_once(".ko").map_or(path.as_str(), |(stem, _)| stem);
                vec![
                    format!("/usr/lib/debug{stem}.ko"),
                    format!("/usr/lib/debug{stem}.ko.debug"),
                    format!("{stem}.ko"),
                ]
            }
        };
        paths.into_iter().map(PathBuf::from).collect()
    }

    fn debug_info(&self, search: &DebugSearch) -> Result<Option<DebugInfo>> {
        // All that is known of the running code's file is its build ID.
        let layout = Arc::new(Layout { build_id: self.build_id.clone(), ..Layout::default() });
        let stand_in = Elf { source: Source::Memory(Vec::new().into()), layout };
        let Some(elf) = search.find(&stand_in, Path::new(&self.name()), &self.usual_debug_paths())? else {
            return Ok(None);
        };
        if elf.relocatable {
            return Ok(DebugInfo::placed(Placed::new(elf, &self.own, &self.all)?));
        }
        let linked =
            elf.sections.iter().find(|section| section.name == ".text").map_or(0, |text| text.address);
        Ok(DebugInfo::linked(elf, self.text.wrapping_sub(linked)))
    }

    /// Reads the code as it runs; or, failing that, as a file of the same build has it.
    fn read_code(&self, symbols: Vec<Symbol>, debug: Option<&DebugInfo>) -> Result<Vec<Part>> {
        let with = |read: &dyn Fn(u64, u64) -> Result<Vec<u8>>| {
            let part = |symbol: &Symbol| {
                let bytes = without_gap(read(symbol.address, symbol.size).ok()?);
                (!bytes.is_empty()).then(|| Part { symbol: symbol.clone(), bytes })
            };
            symbols.iter().map(part).collect::<Option<Vec<_>>>()
        };
        let from_memory = || {
            let memory = open_anywhere(Path::new("/proc/kcore"), |_| true)?;
            with(&|address, size| memory.read_at(address, size))
                .filter(|parts| !parts.iter().any(has_breakpoint))
        };
        let from_module_file = || {
            let path = module_file::locate(&self.release, self.module?)?;
            let placed = Placed::new(module_file::open(&path, &self.build_id)?, &self.own, &self.all).ok()?;
            with(&|address, size| placed.read_at(address, size))
        };
        let from_debug_file =
            || with(&|address, size| debug.context("no debug file")?.read_code(address, size));
        from_memory().or_else(from_module_file).or_else(from_debug_file).with_context(|| {
            format!(
                "cannot read the code of {}: /proc/kcore needs CONFIG_PROC_KCORE and CAP_SYS_RAWIO, and no \
                 other tool's kprobe inside the function; or name its file with --debuginfo",
                self.name()
            )
        })
    }
}

/// Whether somebody's kprobe has replaced an instruction, which then cannot be decoded.
fn has_breakpoint(part: &Part) -> bool {
    let Ok(code) = Code::decode(&[(0, &part.bytes)]) else { return true };
    code.instructions().windows(2).any(|pair| {
        pair[0].flow == Flow::Next && !pair[0].is_nop && part.bytes[pair[1].address as usize] == INT3
    })
}

/// Cuts off the zeros that follow the last function of a section. Its last instruction may end in some.
fn without_gap(mut bytes: Vec<u8>) -> Vec<u8> {
    if let Some(gap) = bytes.windows(GAP.len()).position(|window| window == GAP) {
        let whole =
            (gap..gap + MAX_INSTRUCTION_BYTES).find(|&end| Code::decode(&[(0, &bytes[..end])]).is_ok());
        bytes.truncate(whole.filter(|_| gap > 0).unwrap_or(gap));
    }
    bytes
}

fn build_id(notes: &[u8]) -> Option<String> {
    let mut notes = NoteIterator::<elf::FileHeader64<LE>>::new(LE, 4, notes).ok()?;
    let mut notes = std::iter::from_fn(|| notes.next().ok().flatten());
    let note =
        notes.find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)?;
    Some(note.desc().iter().map(|byte| format!("{byte:02x}")).collect())
}
