//! Turns addresses into frames.

use std::{mem, path::PathBuf, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    Fetch,
    cache::{Cache, guarded, remember},
    downloads::Downloads,
    file::Symbols,
    jit::{self, PerfMap},
    kernel_frames::{KernelCode, KernelFrames},
};
use crate::{
    binary::{Elf, Pages},
    files::attempt,
    host::{Host, files::Binary},
    model::{Frame, Frames, Line, Module, ModuleKind, SECOND},
};

/// Most JITs never write a perf map, so one that is missing is looked for ever more rarely, up to this.
const MAX_PERF_MAP_INTERVAL: u64 = 5 * SECOND;
/// When room is short, what has not been used for this long gives way. What is in use never does, since it
/// would only be loaded again.
const IN_USE: u64 = 30 * SECOND;
/// A file that did not answer, or for which there was no room, is tried again after this long.
const RETRY: u64 = 30 * SECOND;
/// Perf maps stay open until the next upkeep, unless there are more than this.
const MAX_OPEN_PERF_MAPS: usize = 32;

/// An address within the instruction that is running: for a caller, the call.
pub enum Address {
    Kernel(u64),
    File {
        binary: Arc<Binary>,
        address: u64,
        into_function: u32,
    },
    Unreadable {
        module: Arc<Module>,
        offset: u64,
    },
    Jit(u64),
    /// Functions that their runtime has named, and the address of their generated code if they have any.
    Source(Arc<Frame>, Option<u64>),
    Unmapped,
}

/// Where names come from, besides a file's own symbols.
#[derive(Default, PartialEq)]
pub struct Sources {
    /// Whether DWARF is read for files, lines and inlined functions.
    pub source_lines: bool,
    pub debug_dirs: Vec<PathBuf>,
    /// debuginfod servers.
    pub servers: Vec<String>,
}

/// What could not be named.
#[derive(Default)]
pub struct Failures {
    pub damaged_files: u64,
    /// Files for whose symbols there was no memory.
    pub large_files: u64,
    /// Names in perf maps for which there was no memory.
    pub perf_map_names: u64,
}

struct Named {
    binary: Arc<Binary>,
    symbols: Option<Symbols>,
    frames: FxHashMap<u64, Arc<Frame>>,
    /// When to load the symbols again, and with how much room that is worth it.
    retry: Option<(u64, usize)>,
}

impl Named {
    fn bytes(&self) -> usize {
        let symbols = self.symbols.as_ref().map_or(0, Symbols::bytes);
        symbols + self.frames.capacity() * 20 + self.binary.layout.bytes()
    }
}

struct Jit {
    map: PerfMap,
    first_seen: u64,
    read_at: u64,
    frames: FxHashMap<jit::Entry, Arc<Frame>>,
}

impl Jit {
    fn bytes(&self) -> usize {
        self.map.bytes() + self.frames.capacity() * 28
    }

    fn is_worth_reading(&self, address: u64, now: u64) -> bool {
        let waited = now - self.read_at;
        if self.map.was_found() {
            waited > SECOND || (waited > 0 && self.map.find(address).is_none())
        } else {
            waited >= ((now - self.first_seen) / 4).clamp(SECOND / 4, MAX_PERF_MAP_INTERVAL)
        }
    }
}

/// Names addresses, with caches that keep to a share of the memory.
pub struct Symbolizer {
    host: Host,
    frames: Arc<Frames>,
    fetch: Fetch,
    sources: Sources,
    failures: Failures,
    share: usize,
    /// Of the share, what symbols take.
    used: usize,
    /// The time of the batch at hand.
    now: u64,
    files: Cache<Named>,
    /// Of Go's tables. They take a thirty-second of the share.
    pages: Pages,
    jits: Cache<Jit>,
    jit_module: Arc<Module>,
    /// The processes whose perf maps may be open.
    open_jits: Vec<u64>,
    kernel: KernelFrames,
    downloads: Option<Downloads>,
}

impl Symbolizer {
    /// A symbolizer that takes its frames from `frames`. It is to be configured before its first use.
    pub fn new(host: Host, frames: Arc<Frames>, fetch: Fetch) -> Self {
        Self {
            kernel: KernelFrames::new(host.clone()),
            host,
            frames,
            fetch,
            sources: Sources::default(),
            failures: Failures::default(),
            share: 0,
            used: 0,
            now: 0,
            files: Cache::default(),
            pages: Pages::default(),
            jits: Cache::default(),
            jit_module: Module::without_file("[jit]", ModuleKind::Jit),
            open_jits: Vec::new(),
            downloads: None,
        }
    }

    /// Sets the memory of the caches, and where names come from. Other sources name every file anew.
    pub fn configure(&mut self, sources: Sources, share: usize) {
        self.pages.limit(share / 32);
        self.share = share - share / 32;
        if sources != self.sources {
            let servers = Some(sources.servers.clone()).filter(|servers| !servers.is_empty());
            self.downloads = servers.map(|servers| Downloads::start(servers, self.fetch));
            (self.sources, self.files, self.used) = (sources, Cache::default(), 0);
        }
    }

    /// Reads the kernel's symbols now, and not at the first kernel frame.
    pub fn load_kernel(&mut self) {
        self.kernel.symbols();
    }

    /// Begins a batch of addresses that were taken up to `now`.
    pub fn begin(&mut self, now: u64, kernel_code: &[KernelCode]) {
        self.now = now;
        self.kernel.follow_programs(kernel_code);
    }

    /// The frame at an address of process `pid`, whose serial number is `process`.
    pub fn frame(&mut self, address: &Address, process: u64, pid: u32) -> Arc<Frame> {
        match address {
            Address::Kernel(address) => self.kernel.frame(*address, &self.frames, self.now),
            Address::File { binary, address, into_function } => {
                self.file_frame(binary, *address, *into_function)
            }
            Address::Jit(address) => {
                let frame = self.perf_map_frame(process, pid, *address);
                frame.unwrap_or_else(|| self.frames.unnamed(&self.jit_module, 0, "[jit]"))
            }
            Address::Source(frame, generated) => {
                let listed = generated.and_then(|address| self.perf_map_frame(process, pid, address));
                listed.and_then(|listed| self.renamed(frame, &listed)).unwrap_or_else(|| frame.clone())
            }
            Address::Unreadable { module, offset } => {
                self.frames.unnamed(module, *offset, &placeholder(module, *offset))
            }
            Address::Unmapped => self.frames.marker("[unknown]"),
        }
    }

    /// The failures since the last call.
    pub fn take_failures(&mut self) -> Failures {
        mem::take(&mut self.failures)
    }

    /// Closes files, takes up downloads, and keeps the caches within their share. Returns their size.
    pub fn upkeep(&mut self) -> usize {
        self.kernel.upkeep(self.now);
        let arrived: Vec<_> = self.downloads.iter().flat_map(Downloads::arrived).collect();
        let free = self.share.saturating_sub(self.used);
        for named in self.files.values_mut() {
            named.symbols.iter_mut().for_each(Symbols::close);
            let is_due = named.retry.is_some_and(|(at, room)| at <= self.now && room <= free);
            if is_due || arrived.contains(&named.binary.module.build_id) {
                (named.symbols, named.frames, named.retry) = (None, FxHashMap::default(), None);
            }
        }
        self.close_perf_maps();
        let jits = self.jits.trim(self.now, self.share / 8 * 7, Jit::bytes);
        self.used = jits + self.files.trim(self.now, self.share.saturating_sub(jits), Named::bytes);
        self.used
    }

    fn close_perf_maps(&mut self) {
        self.jits.values_mut().for_each(|jit| jit.map.close());
        self.open_jits.clear();
    }

    /// The bytes that are free, which it tries to make `wanted`: line tables give way to names.
    fn make_room(&mut self, wanted: usize) -> usize {
        let wanted = wanted.min(self.share / 2);
        if self.used + wanted > self.share {
            self.files.keep_since(self.now.saturating_sub(IN_USE));
            self.jits.keep_since(self.now.saturating_sub(IN_USE));
            self.used = self.files.bytes(Named::bytes) + self.jits.bytes(Jit::bytes);
            for symbols in self.files.by_age().into_iter().filter_map(|named| named.symbols.as_mut()) {
                if self.used + wanted > self.share {
                    self.used -= symbols.shed_lines();
                }
            }
        }
        self.share.saturating_sub(self.used)
    }

    /// Line tables take only spare room.
    fn line_room(&self) -> usize {
        if self.sources.source_lines { (self.share * 3 / 4).saturating_sub(self.used) } else { 0 }
    }

    fn named(&mut self, binary: &Arc<Binary>) -> &mut Named {
        let fresh =
            || Named { binary: binary.clone(), symbols: None, frames: FxHashMap::default(), retry: None };
        self.files.entry(binary.serial, self.now, fresh)
    }

    fn load(&mut self, binary: &Arc<Binary>, elf: &Elf) {
        let tables = [".symtab", ".dynsym"].iter().filter_map(|name| elf.section(name));
        let indexed = tables.map(|table| table.size as usize / 2).max().unwrap_or(0);
        let load = |own: &Self, room| {
            attempt(|| {
                guarded(|| Symbols::load(binary, &elf.within(room), &own.sources.debug_dirs, own.line_room()))
            })
        };
        let mut room = self.make_room(indexed.max(self.share / 4));
        let (mut symbols, mut is_stalled) = load(self, room);
        // Its names may be in another table, or in another file.
        if symbols.as_ref().is_some_and(|own| own.is_too_large) && self.make_room(self.share) > room {
            drop(symbols);
            room = self.make_room(0);
            (symbols, is_stalled) = load(self, room);
        }
        self.failures.damaged_files +=
            u64::from(symbols.as_ref().is_none_or(|own| own.is_damaged && !is_stalled));
        let symbols = symbols.unwrap_or_default();
        if symbols.is_too_large {
            self.failures.large_files += 1;
            tracing::warn!("the symbols of {} do not fit in limits.memory", binary.module.path);
        }
        if let Some(downloads) = self.downloads.as_mut().filter(|_| symbols.is_stripped) {
            downloads.ask(&binary.module.build_id);
        }
        self.used += symbols.bytes();
        let worth_it =
            if is_stalled { Some(0) } else { symbols.is_too_large.then_some(room + self.share / 4) };
        let retry = worth_it.map(|room| (self.now + RETRY, room));
        let named = self.named(binary);
        (named.symbols, named.retry) = (Some(symbols), retry);
    }

    /// Lets go of every frame, for when memory is short.
    pub fn forget_frames(&mut self) {
        self.files.values_mut().for_each(|named| named.frames = FxHashMap::default());
        self.jits.values_mut().for_each(|jit| jit.frames = FxHashMap::default());
        self.kernel.forget();
    }

    fn file_frame(&mut self, binary: &Arc<Binary>, address: u64, into_function: u32) -> Arc<Frame> {
        let named = self.named(binary);
        if let Some(frame) = named.frames.get(&address) {
            return frame.clone();
        }
        if named.symbols.is_none()
            && let Some(elf) = binary.open()
        {
            self.load(binary, &elf);
        }
        let (spare, pages) = (self.line_room(), self.pages.clone());
        let named = self.named(binary);
        let before = named.bytes();
        let lines = named.symbols.as_mut().and_then(|symbols| {
            guarded(|| symbols.lines(binary, &pages, address, spare).ok()).unwrap_or(Some(Vec::new()))
        });
        let after = named.bytes();
        self.used = (self.used + after).saturating_sub(before);
        let (layout, module, settled) = (&binary.layout, &binary.module, lines.is_some());
        let offset = layout.offset_of(address).unwrap_or(address);
        let in_plt = || {
            layout.sections.iter().any(|section| {
                section.name.starts_with(".plt") && address.wrapping_sub(section.address) < section.size
            })
        };
        let frame = match lines.filter(|lines| !lines.is_empty()) {
            Some(lines) => self.frames.named(module, offset, lines),
            None if address.wrapping_sub(into_function.into()) == layout.entry => {
                self.frames.named(module, offset, vec![Line::of("_start")])
            }
            None if in_plt() => {
                self.frames.named(module, offset, vec![Line::of(format!("{}@plt", module.name()))])
            }
            // By its function's start, so that a flame graph of stripped code has one box for each.
            None => self.frames.unnamed(
                module,
                offset,
                &placeholder(module, offset.saturating_sub(into_function.into())),
            ),
        };
        if settled { remember(&mut self.named(binary).frames, address, frame) } else { frame }
    }

    fn jit(&mut self, process: u64, pid: u32) -> &mut Jit {
        let fresh = || Jit {
            map: PerfMap::of_process(&self.host, pid),
            first_seen: self.now,
            read_at: 0,
            frames: FxHashMap::default(),
        };
        self.jits.entry(process, self.now, fresh)
    }

    /// Perf maps together leave a quarter of the share to symbols.
    fn follow_perf_map(&mut self, process: u64, pid: u32) {
        let now = self.now;
        let jit = self.jit(process, pid);
        jit.read_at = now;
        let (before, wanted) = (jit.map.bytes(), jit.map.look());
        let free =
            self.make_room(wanted).min((self.share * 3 / 4).saturating_sub(self.jits.bytes(Jit::bytes)));
        let map = &mut self.jit(process, pid).map;
        let (given_up, after) = (map.follow(map.bytes() + free), map.bytes());
        self.failures.perf_map_names += given_up;
        self.used = (self.used + after).saturating_sub(before);
    }

    /// Whoever has asked a runtime for a perf map gets its names. One for another function is out of date.
    fn renamed(&self, frame: &Frame, listed: &Frame) -> Option<Arc<Frame>> {
        let (mut lines, name) = (frame.lines.to_vec(), &listed.lines[0].function);
        lines.last_mut().filter(|outermost| name.contains(&*outermost.function))?.function = name.clone();
        Some(self.frames.named(&frame.module, 0, lines))
    }

    fn perf_map_frame(&mut self, process: u64, pid: u32, address: u64) -> Option<Arc<Frame>> {
        if !self.open_jits.contains(&process) {
            if self.open_jits.len() >= MAX_OPEN_PERF_MAPS {
                self.close_perf_maps();
            }
            self.open_jits.push(process);
        }
        let (now, frames, module) = (self.now, self.frames.clone(), self.jit_module.clone());
        if self.jit(process, pid).is_worth_reading(address, now) {
            self.follow_perf_map(process, pid);
        }
        let jit = self.jit(process, pid);
        jit.map.find(address).and_then(|entry| {
            jit.frames.get(&entry).cloned().or_else(|| {
                let frame = frames.named(&module, 0, vec![Line::of(jit.map.name(entry)?)]);
                Some(remember(&mut jit.frames, entry, frame))
            })
        })
    }
}

fn placeholder(module: &Module, offset: u64) -> String {
    format!("{}+{offset:#x}", module.name())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_perf_map_is_found_within_a_second_at_first_and_within_five_later() {
        for (written_at, most_seconds) in [(1, 1), (3600, 5)] {
            let root = tempfile::tempdir().unwrap();
            let host = Host::at(root.path());
            let folder = host.proc("7/root/tmp");
            fs::create_dir_all(&folder).unwrap();
            let mut symbolizer = Symbolizer::new(host, Arc::default(), |_, _, _, _| Ok(false));
            symbolizer.configure(Sources::default(), 1 << 20);
            let mut name_at = |second: u64| {
                symbolizer.begin((100 + second) * SECOND, &[]);
                symbolizer.frame(&Address::Jit(0x1004), 1, 7).lines[0].function.to_string()
            };
            (0..=written_at).for_each(|second| assert_eq!(name_at(second), "[jit]"));
            fs::write(folder.join("perf-7.map"), "1000 10 pay\n").unwrap();
            assert!((1..=most_seconds).any(|later| name_at(written_at + later) == "pay"), "{written_at}");
        }
    }
}
