//! Turns the kernel's addresses into frames, and follows its modules and BPF programs.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{cache::remember, kernel::KernelSymbols};
use crate::{
    host::Host,
    model::{Frame, Frames, Line, Module, ModuleKind, SECOND},
};

/// A module that was unloaded, or replaced at the same address, is noticed within this time.
const MODULES_INTERVAL: u64 = 10 * SECOND;

/// A BPF program or trampoline that came or, without a name, went.
pub struct KernelCode {
    pub address: u64,
    pub size: u64,
    pub name: Option<String>,
}

pub struct KernelFrames {
    host: Host,
    symbols: Option<KernelSymbols>,
    known: FxHashMap<u64, Arc<Frame>>,
    modules_seen_at: u64,
}

impl KernelFrames {
    pub fn new(host: Host) -> Self {
        Self { host, symbols: None, known: FxHashMap::default(), modules_seen_at: 0 }
    }

    /// The kernel's symbols, which are read at the first call.
    pub fn symbols(&mut self) -> &KernelSymbols {
        self.symbols.get_or_insert_with(|| KernelSymbols::read(&self.host))
    }

    pub fn follow_programs(&mut self, changes: &[KernelCode]) {
        let Some(symbols) = &mut self.symbols else { return };
        for KernelCode { address, size, name } in changes {
            symbols.follow_program(*address, *size, name.as_deref());
            self.known.retain(|cached, _| cached.wrapping_sub(*address) >= *size);
        }
    }

    pub fn upkeep(&mut self, now: u64) {
        if now - self.modules_seen_at >= MODULES_INTERVAL {
            self.follow_modules(now);
        }
    }

    pub fn forget(&mut self) {
        self.known = FxHashMap::default();
    }

    /// Kernel addresses never leave the process: they would give away the kernel's random base.
    pub fn frame(&mut self, address: u64, frames: &Frames, now: u64) -> Arc<Frame> {
        if let Some(frame) = self.known.get(&address) {
            return frame.clone();
        }
        if self.symbols().core_function(address).is_none() && self.modules_seen_at != now {
            self.follow_modules(now);
        }
        let symbols = self.symbols();
        let found = symbols
            .core_function(address)
            .map(|name| (name, "kernel"))
            .or_else(|| symbols.loaded_function(address));
        let module = Module::without_file(
            &format!("[{}]", found.map_or("kernel", |(_, module)| module)),
            ModuleKind::Kernel,
        );
        let frame = match found.map(|(name, _)| Line::of(name)) {
            Some(line) => frames.named(&module, 0, vec![line]),
            None => frames.unnamed(&module, 0, "[kernel]"),
        };
        remember(&mut self.known, address, frame)
    }

    /// Forgets the frames if a module was loaded or unloaded.
    fn follow_modules(&mut self, now: u64) {
        self.modules_seen_at = now;
        if self.symbols.as_mut().is_some_and(|symbols| symbols.follow_modules(&self.host)) {
            self.known.clear();
        }
    }
}
