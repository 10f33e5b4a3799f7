//! Walks a copied user stack from the leaf to the thread's root, by the rules in each file.

use std::{borrow::Cow, cell::Cell, sync::Arc};

use pilotlight_bpf::raw_sample::UserStack;

use rustc_hash::FxHashMap;

use super::{
    Truncation,
    memory::ProcessMemory,
    place::{CodeIn, Place, Role, Stepped, Subject, Walked},
};
use crate::{
    arch::{self, IP, SP},
    binary::{
        Elf, Pages,
        unwind::{Memory, Registers, Rule, Site, Step, UnwindTable},
    },
    config::plan::Shares,
    files::runs_short,
    host::{
        Host,
        copied_code::copied_from,
        files::{Binary, Files, MappedFile},
        processes::Mapping,
    },
    symbols::{Address, cache::Cache},
};

/// Pyroscope keeps no more either.
const MAX_FRAMES: usize = 1000;
/// Start-up code that never returns and has no unwind data, as musl's, leaves no more than this
/// between its frame and the top of the stack.
const ROOT_FRAME_BYTES: u64 = 128;

/// A generated frame this close to the end of the copy is taken to have been cut by it.
const LARGE_FRAME_BYTES: u64 = 2048;
const MAX_GENERATED_RULES: usize = 4096;

/// A stack's copy, and the last address that was wanted of it in vain.
struct Reader<'a> {
    stack: &'a UserStack<'a>,
    missed: Cell<Option<u64>>,
}

impl Memory for Reader<'_> {
    fn word(&self, address: u64) -> Option<u64> {
        let word = self.stack.word(address);
        if word.is_none() {
            self.missed.set(Some(address));
        }
        word
    }

    fn waiting_goroutine(&self) -> Option<(u64, u64)> {
        self.stack.waiting_goroutine()
    }
}

pub(super) struct NativeUnwinder {
    files: Files,
    /// A table keeps its binary known, also after the last process that ran it.
    tables: Cache<(Arc<Binary>, UnwindTable)>,
    /// They have what the tables leave of the share.
    pub pages: Pages,
    /// What generated code was decoded to since the last upkeep, by process and address.
    generated: FxHashMap<(u64, u64), Option<Rule>>,
    pub unreadable_files: u64,
    /// The most for the tables together, and for making one.
    share: usize,
    room: usize,
    /// What the tables and headers have grown by since they were last trimmed.
    grown: usize,
}

impl NativeUnwinder {
    pub fn new(host: Host, shares: &Shares) -> Self {
        let (share, room) = limits(shares);
        let (files, tables, pages) = (Files::new(host), Cache::default(), Pages::default());
        pages.limit(share);
        Self {
            files,
            tables,
            pages,
            generated: FxHashMap::default(),
            unreadable_files: 0,
            share,
            room,
            grown: 0,
        }
    }

    /// Closes files, and keeps the rules within their share.
    pub fn upkeep(&mut self, now: u64, shares: &Shares) {
        ((self.share, self.room), self.grown) = (limits(shares), 0);
        let taken =
            self.tables.trim(now, self.share, |(binary, table)| binary.layout.bytes() + table.bytes());
        self.pages.limit(self.share.saturating_sub(taken));
        self.generated = FxHashMap::default();
        self.files.close();
        self.files.sweep();
    }

    /// Whether upkeep cannot wait until it is due.
    pub fn is_crowded(&self) -> bool {
        self.grown > self.share
    }

    /// Visits the frames that can be found, and says why if the root is not among them. `runtime` is asked first
    /// about each that has no unwind data.
    pub fn walk(
        &mut self,
        subject: &Subject<'_>,
        memory: &ProcessMemory<'_>,
        mut runtime: impl FnMut(&Place) -> Option<Stepped>,
        mut visit: impl FnMut(Walked),
    ) -> Result<(), Truncation> {
        let Subject { stack, process, .. } = *subject;
        let (mut registers, mut is_return_address) = (Registers::from_pt_regs(&stack.registers), false);
        // Whether unwind data has led to the frame at hand, so that its address is no guess.
        let mut is_sure = false;
        for _ in 0..MAX_FRAMES {
            let resumes_at = registers.get(IP).ok_or(Truncation::BadUnwindData)?;
            // Many libraries start a fiber's stack so.
            if resumes_at == 0 && is_sure {
                return Ok(());
            }
            let (address, sp) =
                (resumes_at.wrapping_sub(is_return_address.into()), registers.get(SP).unwrap_or(0));
            let (frame, site) = self.locate(subject, memory, address, is_return_address);
            let (rule, is_generated) =
                (site.as_ref().map(|site| &*site.rule), matches!(frame, Address::Jit(_)));
            let has_no_data = is_generated || matches!(rule, Some(Rule::Guess(_) | Rule::FramePointer));
            let code = || process.mapping(address).map_or(CodeIn::File, |mapping| CodeIn::of(mapping));
            let place = || Place { registers, is_innermost: !is_return_address, code: code() };
            let (reader, is_code) =
                (Reader { stack, missed: Cell::new(None) }, |at| process.mapping(at).is_some());
            if let Some(Stepped { functions, role, caller }) =
                has_no_data.then(|| runtime(&place())).flatten()
            {
                let caller = caller.or_else(|| {
                    let rule =
                        (is_generated && !is_return_address).then(|| self.decode(memory, resumes_at))??;
                    matches!(rule.step(&mut registers, &reader, is_code), Step::Called).then_some(registers)
                });
                let role = if caller.is_none() && functions.is_none() { Role::Shown } else { role };
                visit(Walked { frame, address, sp, functions, role });
                let is_cut = !stack.is_whole && stack.end.saturating_sub(sp) < LARGE_FRAME_BYTES;
                registers =
                    caller.ok_or(if is_cut { Truncation::StackBytes } else { Truncation::GeneratedCode })?;
                (is_return_address, is_sure) = (true, false);
                continue;
            }
            if is_sure && rule == Some(&Rule::Planted) {
                let (frame, _) = self.locate(subject, memory, resumes_at, false);
                visit(Walked { frame, address, sp, functions: None, role: Role::Shown });
                return Ok(());
            }
            let unknown =
                if is_generated && !is_return_address { &Rule::Generated } else { &Rule::FramePointer };
            let mut step = rule.unwrap_or(unknown).step(&mut registers, &reader, is_code);
            if is_generated
                && matches!(step, Step::Failed)
                && let Some(rule) = self.decode(memory, resumes_at)
            {
                step = rule.step(&mut registers, &reader, is_code);
            }
            let failure = matches!(step, Step::Failed).then(|| reason(&frame, rule, &reader));
            visit(Walked { frame, address, sp, functions: None, role: Role::Shown });
            if let Some(failure) = failure {
                let left = registers.get(SP).filter(|_| stack.is_whole).map(|sp| stack.end.wrapping_sub(sp));
                let is_root = rule.is_some() && left.is_some_and(|left| left <= ROOT_FRAME_BYTES);
                return if is_root { Ok(()) } else { Err(failure) };
            } else if matches!(step, Step::Root) {
                return Ok(());
            }
            is_return_address = matches!(step, Step::Called);
            is_sure = is_return_address && matches!(rule, Some(Rule::Exact { .. }));
        }
        Err(Truncation::UserDepth)
    }

    /// The binary that a mapping holds, and what the process adds to its addresses.
    pub fn binary(&mut self, mapping: &Mapping, memory: &ProcessMemory<'_>) -> Option<(Arc<Binary>, u64)> {
        let MappedFile::File { binary, route, offset } = &*self.file(mapping, memory) else { return None };
        binary.seen_in(memory.owner, route);
        let (_, bias) = binary
            .layout
            .biases(mapping.region.start..mapping.region.end, *offset)
            .find(|(own, _)| own.executable)?;
        Some((binary.clone(), bias))
    }

    /// Notes that a binary's code keeps frame pointers wherever it has no unwind data.
    pub fn trust_frame_pointers(&mut self, binary: &Arc<Binary>, now: u64) {
        self.tables
            .entry(binary.serial, now, || (binary.clone(), UnwindTable::default()))
            .1
            .trusts_frame_pointers = true;
    }

    fn file<'a>(&mut self, mapping: &'a Mapping, memory: &ProcessMemory<'_>) -> Cow<'a, MappedFile> {
        if let Some(known) = mapping.file.get() {
            return Cow::Borrowed(known);
        }
        let (file, is_in_doubt) = runs_short(|| {
            let copied = mapping.beside.as_ref().and_then(|beside| {
                let file = self.files.identify(beside, memory.owner);
                copied_from(file, beside, &mapping.region, |address, length| memory.read(address, length))
            });
            copied.unwrap_or_else(|| self.files.identify(&mapping.region, memory.owner))
        });
        self.unreadable_files += u64::from(matches!(file, MappedFile::Unreadable(_)));
        if is_in_doubt { Cow::Owned(file) } else { Cow::Borrowed(mapping.file.get_or_init(|| file)) }
    }

    /// The rule for generated code that keeps no frame pointer, from its way to a return.
    fn decode(&mut self, memory: &ProcessMemory<'_>, resumes_at: u64) -> Option<&Rule> {
        if self.generated.len() >= MAX_GENERATED_RULES {
            self.generated.clear();
        }
        let read = |at: u64, length| {
            memory.read(at, length as usize).or_else(|| memory.read(at, 4096 - at as usize % 4096))
        };
        let decode = || arch::frame_from_code(resumes_at, read).map(Rule::Guess);
        self.generated.entry((memory.serial, resumes_at)).or_insert_with(decode).as_ref()
    }

    fn locate(
        &mut self,
        &Subject { process, owner, now, .. }: &Subject<'_>,
        memory: &ProcessMemory<'_>,
        address: u64,
        is_return_address: bool,
    ) -> (Address, Option<Site>) {
        let Some(mapping) = process.mapping(address) else { return (Address::Unmapped, None) };
        let offset_from = |start: u64| (address - mapping.region.start).wrapping_add(start);
        let file = self.file(mapping, memory);
        let (binary, route, offset) = match &*file {
            MappedFile::Anonymous => return (Address::Jit(address), None),
            MappedFile::Unreadable(module) => {
                return (
                    Address::Unreadable {
                        module: module.clone(),
                        offset: offset_from(mapping.region.offset),
                    },
                    None,
                );
            }
            MappedFile::File { binary, route, offset } => (binary, route, offset_from(*offset)),
        };
        let Some(address) = binary.layout.address_of(offset) else {
            return (Address::Unreadable { module: binary.module.clone(), offset }, None);
        };
        binary.seen_in(owner, route);
        let (_, table) = self.tables.entry(binary.serial, now, || {
            self.grown += binary.layout.bytes();
            (binary.clone(), UnwindTable::default())
        });
        let site = table.cached(address, is_return_address).or_else(|| {
            let (before, resumes_at) = (table.bytes(), address.wrapping_add(is_return_address.into()));
            let learn = |elf: &Elf| table.learn(&elf.within(self.room), address, resumes_at);
            let site = binary.paged(&self.pages, learn).flatten();
            self.grown += table.bytes().saturating_sub(before);
            site
        });
        let into_function = site.as_ref().map_or(0, |site| site.into_function);
        (Address::File { binary: binary.clone(), address, into_function }, site)
    }
}

fn limits(shares: &Shares) -> (usize, usize) {
    (shares.unwind_rules, shares.unwind_rules * 3)
}

/// Why `rule` did not lead from `frame` to its caller.
fn reason(frame: &Address, rule: Option<&Rule>, reader: &Reader<'_>) -> Truncation {
    let Reader { stack, missed } = reader;
    match (frame, rule, missed.get()) {
        (Address::Unmapped, ..) => Truncation::Unmapped,
        (Address::Jit(_), ..) => Truncation::GeneratedCode,
        (_, None, _) => Truncation::UnreadableFile,
        (_, Some(Rule::FramePointer), _) => Truncation::NoUnwindData,
        (.., Some(missed)) if (stack.start..stack.end).contains(&missed) => Truncation::PageMissing,
        (.., Some(missed)) if missed >= stack.end && !stack.is_whole => Truncation::StackBytes,
        (.., Some(_)) if stack.chain_is_cut() => Truncation::StackBytes,
        (_, Some(Rule::Exact { .. }), _) => Truncation::BadUnwindData,
        _ => Truncation::NoUnwindData,
    }
}
