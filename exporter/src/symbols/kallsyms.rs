//! The running kernel's symbols: its own, its modules' and those of BPF programs.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader},
};

use anyhow::{Context, Result};

use super::{Symbol, Symbols};
use crate::host::Host;

/// Symbols carry no size: a function reaches to the next symbol, or this far.
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
/// In place of a name, for a symbol that only marks where the function before it ends.
const NO_NAME: u32 = u32::MAX;

/// One line of kallsyms.
#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    /// 0 if `kernel.kptr_restrict` hides it.
    pub address: u64,
    /// False for data, and for the padding before a function.
    pub is_function: bool,
    pub name: &'a str,
    /// The module, or `bpf` for a BPF program; `None` for the kernel itself.
    pub module: Option<&'a str>,
}

/// Visits each line, which takes the kernel some tens of milliseconds.
pub(super) fn each_line(host: &Host, mut visit: impl FnMut(Line<'_>)) -> Result<()> {
    let path = host.proc("kallsyms");
    let failed = || format!("cannot read {}", path.display());
    let mut text = BufReader::with_capacity(64 << 10, File::open(&path).with_context(failed)?);
    let mut line = String::new();
    while text.read_line(&mut line).with_context(failed)? > 0 {
        let mut fields = line.split_ascii_whitespace();
        if let (Some(address), Some(kind), Some(name)) = (fields.next(), fields.next(), fields.next()) {
            visit(Line {
                address: u64::from_str_radix(address, 16).unwrap_or(0),
                is_function: matches!(kind, "t" | "T" | "w" | "W") && !name.starts_with("__pfx_"),
                name,
                module: fields.next().map(|module| module.trim_matches(['[', ']'])),
            });
        }
        line.clear();
    }
    Ok(())
}

/// Symbols by address, packed: 8 bytes each, and the functions' names in one string.
#[derive(Default)]
pub struct Kallsyms {
    /// By the upper half of the address: the lower half, and where the name starts.
    regions: BTreeMap<u32, Vec<[u32; 2]>>,
    /// Each is followed by a tab and its module, if any, and by a newline.
    names: String,
}

impl Kallsyms {
    /// Reads the lines that `keep` takes. The functions' sizes are right only if it takes them all.
    pub fn read(host: &Host, keep: impl Fn(&Line<'_>) -> bool) -> Result<Self> {
        let mut table = Self::default();
        each_line(host, |line| {
            if keep(&line) {
                table.add(line);
            }
        })?;
        table.finish();
        Ok(table)
    }

    pub(super) fn add(&mut self, line: Line<'_>) {
        let name = if line.is_function { self.add_name(&line) } else { NO_NAME };
        self.regions.entry((line.address >> 32) as u32).or_default().push([line.address as u32, name]);
    }

    /// With control-flow integrity most functions follow a `__cfi_NAME`, whose text then serves both.
    fn add_name(&mut self, line: &Line<'_>) -> u32 {
        let start = self.names.len();
        self.names.push_str(line.name);
        self.names.extend(line.module.into_iter().flat_map(|module| ["\t", module]));
        self.names.push('\n');
        let (before, own) = self.names.split_at(start);
        let length = own.len();
        if before.ends_with(own) {
            self.names.truncate(start);
        }
        (self.names.len() - length) as u32
    }

    pub(super) fn finish(&mut self) {
        for entries in self.regions.values_mut() {
            entries.sort_unstable();
            entries.shrink_to_fit();
        }
        self.names.shrink_to_fit();
    }

    /// The name and the module of the function that holds an address.
    pub(super) fn function_at(&self, address: u64) -> Option<(&str, Option<&str>)> {
        let mut regions = self.regions.range(..=(address >> 32) as u32).rev();
        let (start, name) = regions.find_map(|(&upper, entries)| {
            let after = entries.partition_point(|entry| unpack(upper, entry).0 <= address);
            entries[..after].last().map(|entry| unpack(upper, entry))
        })?;
        self.name(name).filter(|_| address - start < MAX_FUNCTION_BYTES)
    }

    /// The functions of one module, or for `None` of the kernel itself.
    pub fn of_module<'a>(&'a self, module: Option<&'a str>) -> impl Symbols {
        OfModule { table: self, module }
    }

    fn name(&self, start: u32) -> Option<(&str, Option<&str>)> {
        let line = self.names.get(start as usize..)?.lines().next()?;
        Some(line.split_once('\t').map_or((line, None), |(name, module)| (name, Some(module))))
    }

    fn entries(&self) -> impl Iterator<Item = (u64, u32)> {
        self.regions
            .iter()
            .flat_map(|(&upper, entries)| entries.iter().map(move |entry| unpack(upper, entry)))
    }
}

fn unpack(upper: u32, &[lower, name]: &[u32; 2]) -> (u64, u32) {
    (u64::from(upper) << 32 | u64::from(lower), name)
}

impl Symbols for Kallsyms {
    fn each(&self, visit: &mut dyn FnMut(Symbol<&str>)) -> Result<()> {
        let mut later = self.entries().map(|(address, _)| address).peekable();
        for (address, name) in self.entries() {
            while later.next_if(|&start| start <= address).is_some() {}
            let size = later.peek().map_or(u64::MAX, |next| next - address).min(MAX_FUNCTION_BYTES);
            if let Some((name, module)) = self.name(name) {
                visit(Symbol { address, name, size, module, is_ifunc: false });
            }
        }
        Ok(())
    }
}

struct OfModule<'a> {
    table: &'a Kallsyms,
    module: Option<&'a str>,
}

impl Symbols for OfModule<'_> {
    fn each(&self, visit: &mut dyn FnMut(Symbol<&str>)) -> Result<()> {
        self.table.each(&mut |symbol| {
            if symbol.module == self.module {
                visit(symbol);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const TEXT: &str = "ffffffff81000000 T vfs_read\nffffffff81000040 t __pfx_vfs_write\n\
        ffffffffc0001000 t nfsd4_open\t[nfsd]\nffffffffc0000ff0 t __pfx_nfsd4_open\t[nfsd]\n\
        ffffffffc0000100 T nft_do_chain\t[nf_tables]\nffffffffc0000200 d counters\t[nf_tables]\n\
        ffff800080000000 t bpf_prog_far_away\t[bpf]\n";

    fn read(keep: impl Fn(&Line<'_>) -> bool) -> Kallsyms {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        fs::create_dir(host.proc("")).unwrap();
        fs::write(host.proc("kallsyms"), TEXT).unwrap();
        Kallsyms::read(&host, keep).unwrap()
    }

    #[test]
    fn an_address_is_named_by_the_function_before_it_and_not_from_afar() {
        let table = read(|line| line.is_function);
        assert_eq!(table.function_at(0xffff_ffff_c000_1010), Some(("nfsd4_open", Some("nfsd"))));
        assert_eq!(table.function_at(0xffff_ffff_c000_0210), Some(("nft_do_chain", Some("nf_tables"))));
        assert_eq!(table.function_at(0xffff_8000_8000_0010), Some(("bpf_prog_far_away", Some("bpf"))));
        assert_eq!(table.function_at(0xffff_ffff_c010_0000), None);
        assert_eq!(table.function_at(0x1000), None);
    }

    #[test]
    fn a_function_and_its_cfi_preamble_keep_their_names_in_one_text() {
        let mut table = Kallsyms::default();
        for (address, name) in [(0x10, "__cfi_vfs_read"), (0x20, "vfs_read")] {
            table.add(Line { address, is_function: true, name, module: None });
        }
        let names = [0x1f, 0x20].map(|address| table.function_at(address).unwrap().0);
        assert_eq!((names, table.names.len()), (["__cfi_vfs_read", "vfs_read"], 15));
    }

    #[test]
    fn a_function_ends_at_the_next_symbol_of_any_kind() {
        let table = read(|_| true);
        let sizes = |module| {
            let symbols = table.of_module(module).select(|_| true).unwrap();
            symbols.iter().map(|symbol| (symbol.qualified(), symbol.size)).collect::<Vec<_>>()
        };
        assert_eq!(sizes(None), [("vfs_read".into(), 0x40)]);
        assert_eq!(sizes(Some("nf_tables")), [("nf_tables:nft_do_chain".into(), 0x100)]);
    }
}
