//! The running kernel's symbols: its own, its modules' and those of BPF programs.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader},
};

use crate::host::Host;

/// Symbols carry no size; an address further than this from the last of its module has no name.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
const MAX_PROGRAMS: usize = 16_384;

/// One line of `/proc/kallsyms`.
#[derive(Clone, Copy, Debug)]
pub struct KernelSymbol<'a> {
    /// 0 if `kernel.kptr_restrict` hides it.
    pub address: u64,
    /// As `nm` has it: `t` or `T` for code.
    pub kind: u8,
    pub name: &'a str,
    /// The module, or `bpf` for a BPF program; `None` for the kernel itself.
    pub module: Option<&'a str>,
}

impl KernelSymbol<'_> {
    /// Whether this is a function, and not data or the padding before a function.
    pub fn is_function(&self) -> bool {
        matches!(self.kind, b't' | b'T' | b'w' | b'W') && !self.name.starts_with("__pfx_")
    }
}

/// Visits each line of `/proc/kallsyms`, which takes the kernel some tens of milliseconds.
pub fn each_symbol(host: &Host, visit: impl FnMut(KernelSymbol<'_>)) -> io::Result<()> {
    each_symbol_in(BufReader::with_capacity(64 << 10, File::open(host.proc("kallsyms"))?), visit)
}

fn each_symbol_in(mut text: impl BufRead, mut visit: impl FnMut(KernelSymbol<'_>)) -> io::Result<()> {
    let mut line = String::new();
    while text.read_line(&mut line)? > 0 {
        let mut fields = line.split_ascii_whitespace();
        if let (Some(address), Some(kind), Some(name)) = (fields.next(), fields.next(), fields.next()) {
            visit(KernelSymbol {
                address: u64::from_str_radix(address, 16).unwrap_or(0),
                kind: kind.as_bytes()[0],
                name,
                module: fields.next().map(|module| module.trim_matches(['[', ']'])),
            });
        }
        line.clear();
    }
    Ok(())
}

/// Functions by address, packed: 8 bytes each, and their names in one string.
#[derive(Default)]
struct Table {
    base: u64,
    /// The offset from `base`, and where the name starts.
    entries: Vec<[u32; 2]>,
    /// Each is followed by a tab and its module, if any, and by a newline.
    names: String,
}

impl Table {
    fn add(&mut self, symbol: KernelSymbol<'_>) {
        // The kernel's code and its modules' lie in the top 2 GiB.
        self.base = symbol.address & !u64::from(u32::MAX);
        self.entries.push([symbol.address as u32, self.names.len() as u32]);
        self.names.push_str(symbol.name);
        self.names.extend(symbol.module.into_iter().flat_map(|module| ["\t", module]));
        self.names.push('\n');
    }

    fn finish(&mut self) {
        self.entries.sort_unstable();
        self.entries.shrink_to_fit();
        self.names.shrink_to_fit();
    }

    fn find(&self, address: u64) -> Option<(&str, Option<&str>)> {
        let offset = u32::try_from(address.checked_sub(self.base)?).ok()?;
        let [start, name] =
            self.entries[self.entries.partition_point(|entry| entry[0] <= offset).checked_sub(1)?];
        let line = self.names[name as usize..]
            .lines()
            .next()
            .filter(|_| u64::from(offset - start) < MAX_FUNCTION_BYTES)?;
        Some(line.split_once('\t').map_or((line, None), |(name, module)| (name, Some(module))))
    }
}

/// Names for kernel addresses.
#[derive(Default)]
pub struct KernelSymbols {
    core: Table,
    modules: Table,
    /// Each module's name and address, as last seen.
    loaded: Vec<String>,
    /// BPF programs and trampolines, by address: their size and name.
    programs: BTreeMap<u64, (u64, Box<str>)>,
}

impl KernelSymbols {
    /// Reads them all.
    pub fn read(host: &Host) -> Self {
        let mut symbols = Self { loaded: loaded_modules(host), ..Self::default() };
        symbols.read_tables(host, true);
        symbols
    }

    /// Reads the modules' symbols again if any was loaded or unloaded, and says whether it did.
    pub fn follow_modules(&mut self, host: &Host) -> bool {
        let loaded = loaded_modules(host);
        let changed = loaded != self.loaded;
        if changed {
            self.loaded = loaded;
            self.read_tables(host, false);
        }
        changed
    }

    /// Notes a BPF program that the kernel announced, or with no `name`, that it is gone.
    pub fn follow_program(&mut self, address: u64, size: u64, name: Option<&str>) {
        match name {
            Some(name) if self.programs.len() < MAX_PROGRAMS => {
                drop(self.programs.insert(address, (size, name.into())))
            }
            _ => drop(self.programs.remove(&address)),
        }
    }

    /// A function of the kernel itself.
    pub fn core_function(&self, address: u64) -> Option<&str> {
        self.core.find(address).map(|(name, _)| name)
    }

    /// A function of a module or a BPF program, and the module's name or `bpf`.
    pub fn loaded_function(&self, address: u64) -> Option<(&str, &str)> {
        match self.programs.range(..=address).next_back() {
            Some((start, (size, name))) if address - start < *size => Some((name, "bpf")),
            _ => self.modules.find(address).map(|(name, module)| (name, module.unwrap_or_default())),
        }
    }

    fn read_tables(&mut self, host: &Host, with_core: bool) {
        let mut modules = Table::default();
        let read = each_symbol(host, |symbol| match symbol.module {
            _ if symbol.address == 0 || !symbol.is_function() => {}
            Some(_) => modules.add(symbol),
            None if with_core => self.core.add(symbol),
            None => {}
        });
        if let Err(error) = read {
            tracing::warn!("cannot read /proc/kallsyms, so kernel frames have no names: {error}");
        }
        self.core.finish();
        modules.finish();
        self.modules = modules;
    }
}

/// A kernel built without modules has no such file.
fn loaded_modules(host: &Host) -> Vec<String> {
    let list = fs::read_to_string(host.proc("modules")).unwrap_or_default();
    let name_and_address = |line: &str| line.split(' ').step_by(5).collect::<String>();
    list.lines().map(name_and_address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_named_by_the_function_before_it_and_not_from_afar() {
        let text = "ffffffffc0001000 t nfsd4_open\t[nfsd]\nffffffffc0000ff0 t __pfx_nfsd4_open\t[nfsd]\n\
                    ffffffffc0000100 T nft_do_chain\t[nf_tables]\nffffffffc0000200 d counters\t[nf_tables]\n";
        let mut table = Table::default();
        each_symbol_in(text.as_bytes(), |symbol| {
            if symbol.is_function() {
                table.add(symbol);
            }
        })
        .unwrap();
        table.finish();
        assert_eq!(table.find(0xffff_ffff_c000_1010), Some(("nfsd4_open", Some("nfsd"))));
        assert_eq!(table.find(0xffff_ffff_c000_0210), Some(("nft_do_chain", Some("nf_tables"))));
        assert_eq!(table.find(0xffff_ffff_c010_0000), None);
        assert_eq!(table.find(0x1000), None);
    }
}
