//! A function of the running kernel, or of a loaded module.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use pilotlight_bpf::probe::attach::has_kprobes;

use super::{
    Search,
    dwarf::DebugInfo,
    function::{Part, TimedFunction},
    module_file::{self, RelocatedModule},
    resolve,
};
use crate::{
    arch::{Code, Flow, MAX_INSTRUCTION_BYTES},
    binary::{Elf, Layout, Source},
    collect::hazards::require_safe_function,
    model::text::did_you_mean,
    symbols::{Kallsyms, Symbol, Symbols, lookup},
};

/// No code has this many zeros in a row; the gap after a module's last function has.
const GAP: [u8; 24] = [0; 24];

/// The running kernel or one of its modules.
struct KernelImage<'a> {
    search: &'a Search<'a>,
    module: Option<&'a str>,
    release: String,
    /// Empty if it has none.
    build_id: String,
    /// The address of the kernel's `.text`.
    text: u64,
    /// Those of the kernel and of every module.
    symbols: Kallsyms,
}

pub fn find(module: Option<&str>, name: &str, search: &Search<'_>) -> Result<TimedFunction> {
    ensure!(
        has_kprobes(),
        "this kernel has no kprobes (CONFIG_KPROBE_EVENTS), so the lines of its functions cannot be timed; \
         those of programs and libraries can"
    );
    let image = KernelImage::read(module, search)?;
    let own = image.symbols.of_module(module);
    let Some(parts) = resolve::parts(&own, name)? else {
        if let Some(other) = lookup(&image.symbols, name)?.in_full().last() {
            let target = other.module.as_ref().map_or("kernel".into(), |other| format!("module:{other}"));
            bail!("{} has no function {name}; the TARGET {target} has", image.name());
        }
        return Err(resolve::missing(&own, name, &image.name(), image.debug_info()?.as_ref())?);
    };
    require_safe_function(&parts[0].name).with_context(|| name.to_owned())?;
    let debug = image.debug_info()?;
    let mut function = TimedFunction::decode(image.read_code(&parts, debug.as_ref())?)?;
    let names = image.symbols.names_at(&function.targets())?;
    function.name_callees(|_, _, target| names.get(&target?).cloned());
    if let Some(debug) = debug.filter(|_| !search.blocks_only) {
        function.read_lines(&debug);
    }
    Ok(function)
}

impl<'a> KernelImage<'a> {
    fn read(module: Option<&'a str>, search: &'a Search<'a>) -> Result<Self> {
        let host = search.host;
        if let Some(module) = module {
            let loaded: Vec<_> = host.modules().into_iter().map(|loaded| loaded.name).collect();
            ensure!(
                loaded.iter().any(|name| name == module),
                "no module {module} is loaded (a built-in one is part of `kernel`){}",
                did_you_mean(module, &loaded)
            );
        }
        let symbols = Kallsyms::read(host, |_| true)?;
        let text = symbols.select(|symbol| symbol.name == "_stext")?.first().map_or(0, |start| start.address);
        ensure!(
            text != 0,
            "the kernel hides its addresses; run as root with CAP_SYSLOG, and kernel.kptr_restrict below 2"
        );
        let release = host.sysctl("kernel/osrelease").context("cannot read the sysctl kernel.osrelease")?;
        let build_id = host.kernel_build_id(module).unwrap_or_default();
        Ok(Self { search, module, release, build_id, text, symbols })
    }

    fn name(&self) -> String {
        self.module.map_or("the running kernel".into(), |module| format!("the loaded module {module}"))
    }

    fn module_path(&self, module: &str) -> Result<String> {
        self.search.in_any_root(|root| module_file::locate(root, &self.release, module))
    }

    /// Where distributions and kernel builds put a debug file, other than under its build ID.
    fn usual_debug_paths(&self) -> Vec<PathBuf> {
        let release = &self.release;
        let paths = match self.module.map(|module| self.module_path(module)) {
            None => vec![
                format!("/usr/lib/debug/boot/vmlinux-{release}"),
                format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
                format!("/lib/modules/{release}/build/vmlinux"),
                format!("/boot/vmlinux-{release}"),
            ],
            Some(Err(_)) => Vec::new(),
            Some(Ok(path)) => {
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

    fn relocate(&self, module_file: Elf) -> Result<RelocatedModule> {
        RelocatedModule::new(module_file, &self.symbols.of_module(self.module), &self.symbols)
    }

    fn debug_info(&self) -> Result<Option<DebugInfo>> {
        // All that is known of the running code's file is its build ID.
        let layout = Arc::new(Layout { build_id: self.build_id.clone(), ..Layout::default() });
        let stand_in = Elf::new(Source::Memory(Vec::new().into()), layout);
        let Some(elf) =
            self.search.debug_file(&stand_in, Path::new(&self.name()), &self.usual_debug_paths())?
        else {
            return Ok(None);
        };
        if elf.relocatable {
            return Ok(DebugInfo::module(self.relocate(elf)?));
        }
        let linked =
            elf.sections.iter().find(|section| section.name == ".text").map_or(0, |text| text.address);
        Ok(DebugInfo::linked(elf, self.text.wrapping_sub(linked)))
    }

    /// Reads the code as it runs; or, failing that, as a file of the same build has it.
    fn read_code(&self, symbols: &[Symbol], debug: Option<&DebugInfo>) -> Result<Vec<Part>> {
        let attempts = std::iter::once_with(|| self.code_in_memory(symbols))
            .chain(self.module.into_iter().map(|module| self.code_in_module_file(module, symbols)))
            .chain(debug.into_iter().map(|debug| {
                read_parts(symbols, |address, size| debug.read_code(address, size)).context("its debug file")
            }));
        let mut reasons = Vec::new();
        for attempt in attempts {
            match attempt {
                Ok(parts) => return Ok(parts),
                Err(reason) => reasons.push(format!("{reason:#}")),
            }
        }
        bail!(
            "cannot read the code of {} ({}); name its file with --debuginfo",
            self.name(),
            reasons.join("; ")
        )
    }

    fn code_in_memory(&self, symbols: &[Symbol]) -> Result<Vec<Part>> {
        let path = self.search.host.proc("kcore");
        // A container runtime masks the file, and then the node's root has the real one.
        let memory = self.search.in_any_root(|root| Elf::from_file(root.open(&path)?));
        let memory = memory
            .with_context(|| format!("{} needs CONFIG_PROC_KCORE and CAP_SYS_RAWIO", path.display()))?;
        let parts = read_parts(symbols, |address, size| memory.read_at(address, size));
        let parts = parts.with_context(|| path.display().to_string())?;
        ensure!(!parts.iter().any(has_breakpoint), "another tool seems to have a kprobe inside the function");
        Ok(parts)
    }

    fn code_in_module_file(&self, module: &str, symbols: &[Symbol]) -> Result<Vec<Part>> {
        let path = self.module_path(module)?;
        let file = self.search.in_any_root(|root| module_file::open(root, path.as_ref(), &self.build_id))?;
        let file = self.relocate(file).context(path.clone())?;
        read_parts(symbols, |address, size| file.read_at(address, size)).context(path)
    }
}

fn read_parts(symbols: &[Symbol], read: impl Fn(u64, u64) -> Result<Vec<u8>>) -> Result<Vec<Part>> {
    let part = |symbol: &Symbol| {
        let bytes = without_gap(read(symbol.address, symbol.size)?);
        ensure!(!bytes.is_empty(), "it has no code for {}", symbol.name);
        Ok(Part { symbol: symbol.clone(), bytes })
    };
    symbols.iter().map(part).collect()
}

/// Whether somebody's kprobe has replaced an instruction, which then cannot be decoded.
fn has_breakpoint(part: &Part) -> bool {
    let Ok(code) = Code::decode(&[(0, &part.bytes)]) else { return true };
    code.instructions()
        .windows(2)
        .any(|pair| pair[0].flow == Flow::Next && !pair[0].is_nop && pair[1].is_breakpoint)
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
