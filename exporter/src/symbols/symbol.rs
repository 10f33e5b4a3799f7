//! Function symbols, whether of a file or of the kernel.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::Result;

use crate::binary::{Elf, demangle};

/// A function symbol. While it is visited, it borrows its text.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symbol<Text = String> {
    /// In the file, or in the running kernel; 0 if `kernel.kptr_restrict` hides it.
    pub address: u64,
    /// As it stands in the symbol table.
    pub name: Text,
    pub size: u64,
    /// The kernel module that has it, or `bpf` for a BPF program.
    pub module: Option<Text>,
    /// Whether its code only picks an implementation for this CPU, and is not itself called.
    pub is_ifunc: bool,
}

impl Symbol<&str> {
    pub fn to_owned(&self) -> Symbol {
        let Self { address, name, size, module, is_ifunc } = *self;
        Symbol { address, name: name.to_owned(), size, module: module.map(str::to_owned), is_ifunc }
    }
}

impl Symbol {
    /// The name as it is written in the source.
    pub fn readable(&self) -> String {
        demangle(self.name.as_bytes())
    }

    /// `module:name`, as the kernel takes it and as `/status` shows it.
    pub fn qualified(&self) -> String {
        self.module.as_ref().map_or_else(|| self.name.clone(), |module| format!("{module}:{}", self.name))
    }
}

/// Something that has function symbols. Each question goes through them once, and keeps only its answer.
pub trait Symbols {
    /// Visits every function. One may be visited twice.
    fn each(&self, visit: &mut dyn FnMut(Symbol<&str>)) -> Result<()>;

    /// The symbols that `accept` takes.
    fn select(&self, mut accept: impl FnMut(&Symbol<&str>) -> bool) -> Result<Vec<Symbol>> {
        let mut found = Vec::new();
        self.each(&mut |symbol| found.extend(accept(&symbol).then(|| symbol.to_owned())))?;
        Ok(found)
    }

    /// The readable name of the function that holds each address; of aliases, the shortest.
    fn names_at(&self, addresses: &BTreeSet<u64>) -> Result<BTreeMap<u64, String>> {
        let mut best = BTreeMap::new();
        self.each(&mut |symbol| {
            for &address in addresses.range(symbol.address..symbol.address.saturating_add(symbol.size.max(1)))
            {
                let rank = (Reverse(symbol.address), symbol.name.len(), Reverse(symbol.name.to_owned()));
                if best.get(&address).is_none_or(|known| rank < *known) {
                    best.insert(address, rank);
                }
            }
        })?;
        Ok(best
            .into_iter()
            .map(|(address, (.., Reverse(name)))| (address, demangle(name.as_bytes())))
            .collect())
    }
}

impl Symbols for Elf {
    fn each(&self, visit: &mut dyn FnMut(Symbol<&str>)) -> Result<()> {
        self.functions(&mut |function| {
            visit(Symbol {
                address: function.address,
                name: &String::from_utf8_lossy(function.name),
                size: function.size,
                module: None,
                is_ifunc: function.indirect,
            });
        })
    }
}

/// Several sources as one, such as a program and its debug file.
impl<Source: Symbols> Symbols for Vec<Source> {
    fn each(&self, visit: &mut dyn FnMut(Symbol<&str>)) -> Result<()> {
        self.iter().try_for_each(|source| source.each(visit))
    }
}
