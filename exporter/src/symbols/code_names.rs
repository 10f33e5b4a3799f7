//! Names for a few addresses in the kernel's code, without keeping all of its symbols.

use rustc_hash::FxHashMap;

use super::kernel::KernelSymbols;
use crate::host::Host;

const MAX_KNOWN: usize = 16_384;

/// The names that have been asked for.
pub struct CodeNames {
    host: Host,
    known: FxHashMap<u64, Option<String>>,
    table: Option<KernelSymbols>,
}

impl CodeNames {
    /// Reads nothing yet.
    pub fn new(host: &Host) -> Self {
        Self { host: host.clone(), known: FxHashMap::default(), table: None }
    }

    /// The function at an address. A new one reads the kernel's symbols, which stay until [`Self::release`].
    pub fn name(&mut self, address: u64) -> Option<String> {
        if self.known.len() >= MAX_KNOWN {
            self.known.clear();
        }
        let look_up = || {
            let table = self.table.get_or_insert_with(|| KernelSymbols::read(&self.host));
            table
                .core_function(address)
                .or_else(|| Some(table.loaded_function(address)?.0))
                .map(str::to_owned)
        };
        self.known.entry(address).or_insert_with(look_up).clone()
    }

    /// Frees the kernel's symbols.
    pub fn release(&mut self) {
        self.table = None;
    }
}
