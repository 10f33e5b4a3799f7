//! Walks a copied user stack from the leaf to the thread's root, by the rules in each file.

use std::{cell::Cell, sync::Arc};

use pilotlight_bpf::raw_sample::UserStack;

use super::Truncation;
use crate::{
    arch::{IP, SP},
    binary::{
        Elf, Pages,
        unwind::{Memory, Registers, Rule, Site, Step, UnwindTable},
    },
    config::plan::Shares,
    host::{
        Host,
        files::{Binary, Files, MappedFile, Owner},
        processes::Process,
    },
    symbols::{Address, cache::Cache},
};

/// Pyroscope keeps no more either.
const MAX_FRAMES: usize = 1000;
/// Start-up code that never returns and has no unwind data, as musl's, leaves no more than this
/// between its frame and the top of the stack.
const ROOT_FRAME_BYTES: u64 = 128;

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
}

pub(super) struct NativeUnwinder {
    files: Files,
    /// A table keeps its binary known, also after the last process that ran it.
    tables: Cache<(Arc<Binary>, UnwindTable)>,
    /// They have what the tables leave of the share.
    pages: Pages,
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
        Self { files, tables, pages, unreadable_files: 0, share, room, grown: 0 }
    }

    /// Closes files, and keeps the rules within their share.
    pub fn upkeep(&mut self, now: u64, shares: &Shares) {
        ((self.share, self.room), self.grown) = (limits(shares), 0);
        let taken =
            self.tables.trim(now, self.share, |(binary, table)| binary.layout.bytes() + table.bytes());
        self.pages.limit(self.share.saturating_sub(taken));
        self.files.close();
        self.files.sweep();
    }

    /// Whether upkeep cannot wait until it is due.
    pub fn is_crowded(&self) -> bool {
        self.grown > self.share
    }

    /// Adds the frames that can be found, and says why if the root is not among them.
    pub fn walk(
        &mut self,
        stack: &UserStack<'_>,
        process: &Process,
        owner: Owner,
        now: u64,
        frames: &mut Vec<Address>,
    ) -> Result<(), Truncation> {
        let (mut registers, mut is_return_address) = (Registers::from_pt_regs(&stack.registers), false);
        for _ in 0..MAX_FRAMES {
            let resumes_at = registers.get(IP).ok_or(Truncation::BadUnwindData)?;
            let address = resumes_at.wrapping_sub(is_return_address.into());
            let (frame, site) = self.locate(process, owner, address, is_return_address, now);
            let rule = site.as_ref().map(|site| &*site.rule);
            let (reader, is_code) =
                (Reader { stack, missed: Cell::new(None) }, |at| process.mapping(at).is_some());
            let unknown = match frame {
                Address::Jit(_) if !is_return_address => &Rule::Generated,
                _ => &Rule::FramePointer,
            };
            let step = rule.unwrap_or(unknown).step(&mut registers, &reader, is_code);
            let failure = matches!(step, Step::Failed).then(|| reason(&frame, rule, &reader));
            frames.push(frame);
            if let Some(failure) = failure {
                let left = registers.get(SP).filter(|_| stack.is_whole).map(|sp| stack.end.wrapping_sub(sp));
                let is_root = rule.is_some() && left.is_some_and(|left| left <= ROOT_FRAME_BYTES);
                return if is_root { Ok(()) } else { Err(failure) };
            } else if matches!(step, Step::Root) {
                return Ok(());
            }
            is_return_address = matches!(step, Step::Called);
        }
        Err(Truncation::UserDepth)
    }

    fn locate(
        &mut self,
        process: &Process,
        owner: Owner,
        address: u64,
        is_return_address: bool,
        now: u64,
    ) -> (Address, Option<Site>) {
        let Some(mapping) = process.mapping(address) else { return (Address::Unmapped, None) };
        let offset = (address - mapping.region.start).wrapping_add(mapping.region.offset);
        let file = mapping.file.get_or_init(|| {
            let file = self.files.identify(&mapping.region, owner);
            self.unreadable_files += u64::from(matches!(file, MappedFile::Unreadable(_)));
            file
        });
        let (binary, route) = match file {
            MappedFile::Anonymous => return (Address::Jit(address), None),
            MappedFile::Unreadable(module) => {
                return (Address::Unreadable { module: module.clone(), offset }, None);
            }
            MappedFile::File { binary, route } => (binary, route),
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
            let mut learn = |file| {
                let elf =
                    Elf::new(self.pages.source(binary.serial, binary.size, file), binary.layout.clone());
                table.learn(&elf.within(self.room), address, resumes_at)
            };
            let site = learn(None).or_else(|| learn(Some(binary.open()?.source)));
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
        (_, Some(Rule::Exact { .. }), _) => Truncation::BadUnwindData,
        _ => Truncation::NoUnwindData,
    }
}
