//! Function symbols, whether of a file or of the kernel.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Result, ensure};

use crate::binary::{Elf, demangle};

const MAX_PICKED_BYTES: usize = 4 << 20;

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
        Ok(self.pick(|symbol| accept(symbol).then_some(()))?.into_iter().map(|((), symbol)| symbol).collect())
    }

    /// The symbols for which `judge` has a verdict, each with that.
    fn pick<T>(&self, mut judge: impl FnMut(&Symbol<&str>) -> Option<T>) -> Result<Vec<(T, Symbol)>> {
        let (mut found, mut bytes) = (Vec::new(), 0);
        self.each(&mut |symbol| {
            if let Some(verdict) = judge(&symbol).filter(|_| bytes <= MAX_PICKED_BYTES) {
                bytes += size_of::<Symbol>() + symbol.name.len();
                found.push((verdict, symbol.to_owned()));
            }
        })?;
        ensure!(bytes <= MAX_PICKED_BYTES, "too many functions answer to that name; give it in full");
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
