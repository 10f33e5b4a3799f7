//! Names for the kernel's frames, kept current as modules and BPF programs come and go.

use std::collections::BTreeMap;

use super::kallsyms::{Kallsyms, each_line};
use crate::host::{Host, modules::LoadedModule};

const MAX_PROGRAMS: usize = 16_384;

/// Names for kernel addresses.
#[derive(Default)]
pub struct KernelSymbols {
    core: Kallsyms,
    modules: Kallsyms,
    /// Each module's name and address, as last seen.
    loaded: Vec<(String, u64)>,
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
        self.core.function_at(address).map(|(name, _)| name)
    }

    /// A function of a module or a BPF program, and the module's name or `bpf`.
    pub fn loaded_function(&self, address: u64) -> Option<(&str, &str)> {
        match self.programs.range(..=address).next_back() {
            Some((start, (size, name))) if address - start < *size => Some((name, "bpf")),
            _ => self.modules.function_at(address).map(|(name, module)| (name, module.unwrap_or_default())),
        }
    }

    fn read_tables(&mut self, host: &Host, with_core: bool) {
        let mut modules = Kallsyms::default();
        let read = each_line(host, |line| match line.module {
            _ if line.address == 0 || !line.is_function => {}
            Some(_) => modules.add(line),
            None if with_core => self.core.add(line),
            None => {}
        });
        if let Err(error) = read {
            tracing::warn!("kernel frames have no names: {error:#}");
        }
        self.core.finish();
        modules.finish();
        self.modules = modules;
    }
}

fn loaded_modules(host: &Host) -> Vec<(String, u64)> {
    host.modules().into_iter().map(|LoadedModule { name, address, .. }| (name, address)).collect()
}
