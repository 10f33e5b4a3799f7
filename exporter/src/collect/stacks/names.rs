//! Turns addresses into frames.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    Loss, SECOND, Settings, State,
    cache::{Cache, guarded},
    downloads::Downloads,
    intern::{Interner, pseudo_module},
    jit::PerfMap,
    raw::{RawFrame, RawStack},
    symbols::Symbols,
};
use crate::{
    config::cpu::Cpu,
    host::{files::Binary, kernel::KernelSymbols},
    model::{Frame, Line, Module, ModuleKind},
};

const MAX_CACHED_ADDRESSES: usize = 1 << 16;

struct Named {
    binary: Arc<Binary>,
    symbols: Option<Symbols>,
    frames: FxHashMap<u64, Arc<Frame>>,
}

struct Jit {
    map: PerfMap,
    read_at: u64,
    frames: FxHashMap<Arc<str>, Arc<Frame>>,
}

pub(super) struct Namer {
    pub interner: Interner,
    state: Arc<State>,
    cpu: Cpu,
    share: usize,
    /// Of the share, what symbols take.
    used: usize,
    /// The time of the batch at hand.
    now: u64,
    files: Cache<Named>,
    jits: Cache<Jit>,
    jit_module: Arc<Module>,
    kernel: Option<KernelSymbols>,
    kernel_frames: FxHashMap<u64, Arc<Frame>>,
    modules_seen_at: u64,
    downloads: Option<Downloads>,
}

impl Namer {
    pub fn new(state: Arc<State>, settings: &Settings) -> Self {
        let mut namer = Self {
            interner: Interner::default(),
            state,
            cpu: settings.cpu.clone(),
            share: settings.names_share(),
            used: 0,
            now: 0,
            files: Cache::default(),
            jits: Cache::default(),
            jit_module: pseudo_module("[jit]", ModuleKind::Jit),
            kernel: None,
            kernel_frames: FxHashMap::default(),
            modules_seen_at: 0,
            downloads: (!settings.cpu.debuginfod.is_empty())
                .then(|| Downloads::start(settings.cpu.debuginfod.clone())),
        };
        if settings.cpu.enabled {
            namer.kernel();
        }
        namer
    }

    /// Begins a batch.
    pub fn begin(&mut self, now: u64, kernel_code: &[(u64, u64, Option<String>)]) {
        self.now = now;
        if let Some(kernel) = &mut self.kernel {
            for (address, size, name) in kernel_code {
                kernel.follow_program(*address, *size, name.as_deref());
                self.kernel_frames.retain(|cached, _| cached.wrapping_sub(*address) >= *size);
            }
        }
    }

    pub fn frame(&mut self, raw: &RawFrame, stack: &RawStack) -> Arc<Frame> {
        match raw {
            RawFrame::Kernel(address) => self.kernel_frame(*address),
            RawFrame::File { binary, address, into_function } => {
                self.file_frame(binary, *address, *into_function)
            }
            RawFrame::Jit(address) => self.jit_frame(stack, *address),
            RawFrame::Unreadable { module, offset } => {
                self.interner.unnamed(module, *offset, &placeholder(module, *offset))
            }
            RawFrame::Unmapped => self.interner.marker("[unknown]"),
        }
    }

    /// Closes files, takes up downloads, and keeps the caches within their share. Returns their size.
    pub fn upkeep(&mut self) -> usize {
        let arrived: Vec<_> = self.downloads.iter().flat_map(Downloads::arrived).collect();
        for named in self.files.values_mut() {
            named.symbols.iter_mut().for_each(Symbols::close);
            if arrived.contains(&named.binary.module.build_id) {
                (named.symbols, named.frames) = (None, FxHashMap::default());
            }
        }
        let jits =
            self.jits.trim(self.now, self.share / 2, |jit| jit.map.bytes() + jit.frames.capacity() * 32);
        let bytes = |named: &Named| {
            named.symbols.as_ref().map_or(0, Symbols::bytes) + named.frames.capacity() * 20 + 4096
        };
        self.used = jits + self.files.trim(self.now, self.share - jits, bytes);
        self.used
    }

    /// Forgets the kernel's frames if a module was loaded or unloaded.
    pub fn follow_modules(&mut self) {
        self.modules_seen_at = self.now;
        if self.kernel.as_mut().is_some_and(KernelSymbols::follow_modules) {
            self.kernel_frames.clear();
        }
    }

    /// Lets go of every frame, for when memory is short.
    pub fn forget_frames(&mut self) {
        self.files.values_mut().for_each(|named| named.frames = FxHashMap::default());
        self.jits.values_mut().for_each(|jit| jit.frames = FxHashMap::default());
        self.kernel_frames = FxHashMap::default();
    }

    fn kernel(&mut self) -> &KernelSymbols {
        self.kernel.get_or_insert_with(KernelSymbols::read)
    }

    /// Kernel addresses never leave the process: they would give away the kernel's random base.
    fn kernel_frame(&mut self, address: u64) -> Arc<Frame> {
        if let Some(frame) = self.kernel_frames.get(&address) {
            return frame.clone();
        }
        if self.kernel().core_function(address).is_none() && self.modules_seen_at != self.now {
            self.follow_modules();
        }
        let kernel = self.kernel();
        let found = kernel
            .core_function(address)
            .map(|name| (name, "kernel"))
            .or_else(|| kernel.loaded_function(address));
        let module =
            pseudo_module(&format!("[{}]", found.map_or("kernel", |(_, module)| module)), ModuleKind::Kernel);
        let frame = match found.map(|(name, _)| Line::of(name)) {
            Some(line) => self.interner.named(&module, 0, vec![line]),
            None => self.interner.unnamed(&module, 0, "[kernel]"),
        };
        remember(&mut self.kernel_frames, address, frame)
    }

    fn file_frame(&mut self, binary: &Arc<Binary>, address: u64, into_function: u32) -> Arc<Frame> {
        let fresh = || Named { binary: binary.clone(), symbols: None, frames: FxHashMap::default() };
        let named = self.files.entry(binary.serial, self.now, fresh);
        if let Some(frame) = named.frames.get(&address) {
            return frame.clone();
        }
        if named.symbols.is_none()
            && let Some(elf) = binary.open()
        {
            // Line tables take only spare room, so that they never push out symbols.
            let room = if self.cpu.source_lines { (self.share * 3 / 4).saturating_sub(self.used) } else { 0 };
            let symbols = guarded(|| Symbols::load(binary, &elf, &self.cpu.debug_dirs, room));
            self.state
                .lose(Loss::FileUnreadable, symbols.as_ref().is_none_or(|symbols| symbols.is_damaged).into());
            let symbols = named.symbols.insert(symbols.unwrap_or_default());
            self.used += symbols.bytes();
            if let Some(downloads) = self.downloads.as_mut().filter(|_| symbols.is_stripped) {
                downloads.ask(&binary.module.build_id);
            }
        }
        let lines = named
            .symbols
            .as_mut()
            .and_then(|symbols| guarded(|| symbols.lines(binary, address).ok()).unwrap_or(Some(Vec::new())));
        let (layout, module, settled) = (&binary.layout, &binary.module, lines.is_some());
        let offset = layout.offset_of(address).unwrap_or(address);
        let in_plt = || {
            layout.sections.iter().any(|section| {
                section.name.starts_with(".plt") && address.wrapping_sub(section.address) < section.size
            })
        };
        let frame = match lines.filter(|lines| !lines.is_empty()) {
            Some(lines) => self.interner.named(module, offset, lines),
            None if address.wrapping_sub(into_function.into()) == layout.entry => {
                self.interner.named(module, offset, vec![Line::of("_start")])
            }
            None if in_plt() => {
                self.interner.named(module, offset, vec![Line::of(format!("{}@plt", module.name()))])
            }
            // By its function's start, so that a flame graph of stripped code has one box for each.
            None => self.interner.unnamed(
                module,
                offset,
                &placeholder(module, offset.saturating_sub(into_function.into())),
            ),
        };
        if settled { remember(&mut named.frames, address, frame) } else { frame }
    }

    fn jit_frame(&mut self, stack: &RawStack, address: u64) -> Arc<Frame> {
        let fresh =
            || Jit { map: PerfMap::of_process(stack.origin.pid), read_at: 0, frames: FxHashMap::default() };
        let jit = self.jits.entry(stack.process, self.now, fresh);
        let may_be_new = jit.read_at != self.now && jit.map.was_found() && jit.map.name(address).is_none();
        if self.now - jit.read_at > SECOND || may_be_new {
            jit.read_at = self.now;
            self.state.lose(Loss::PerfMapTooLarge, jit.map.follow(self.share * 3 / 8));
        }
        let Some(name) = jit.map.name(address) else {
            return self.interner.unnamed(&self.jit_module, 0, "[jit]");
        };
        let frame = jit
            .frames
            .entry(name.clone())
            .or_insert_with(|| self.interner.named(&self.jit_module, 0, vec![Line::of(name.clone())]));
        frame.clone()
    }
}

fn placeholder(module: &Module, offset: u64) -> String {
    format!("{}+{offset:#x}", module.name())
}

fn remember(frames: &mut FxHashMap<u64, Arc<Frame>>, address: u64, frame: Arc<Frame>) -> Arc<Frame> {
    if frames.len() >= MAX_CACHED_ADDRESSES {
        frames.clear();
    }
    frames.insert(address, frame.clone());
    frame
}
