//! How to get from a frame to its caller's, for each address of one file.
//!
//! Rules are worked out when an address is first seen, from a few small reads, so there is no table
//! to load before a process's first sample.

mod eh_frame;
mod extents;
mod rule;

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use self::eh_frame::EhFrame;
pub use self::{
    extents::Extents,
    rule::{Memory, Registers, Rule, Step},
};
use super::{Elf, go::GoTable};
use crate::{arch, files::attempt};

const MAX_CACHED_RANGES: usize = 1 << 16;
const MAX_CACHED_CALLS: usize = 1 << 12;

/// What is known of one address.
#[derive(Clone, Debug)]
pub struct Site {
    pub rule: Arc<Rule>,
    /// How far into its function the address lies; 0 if that is unknown.
    pub into_function: u32,
}

/// A rule, the start of its function, and the addresses for which it holds.
struct Found<R = Rule> {
    rule: R,
    function: u64,
    addresses: Range<u64>,
}

impl Found {
    fn at(address: u64, rule: Rule, function: u64) -> Self {
        Self { rule, function, addresses: address..address.saturating_add(1) }
    }
}

impl Found<Arc<Rule>> {
    fn site(&self, address: u64) -> Site {
        let into_function = address.wrapping_sub(self.function).try_into().unwrap_or(0);
        Site { rule: self.rule.clone(), into_function }
    }
}

/// The unwind rules of one file.
#[derive(Default)]
pub struct UnwindTable {
    sources: Option<(Option<EhFrame>, Option<GoTable>)>,
    /// By their first address. Most of a function's body has one rule, so its samples need one read.
    known: BTreeMap<u64, Found<Arc<Rule>>>,
    /// Calls recur exactly, and with cold caches a hash table finds them much sooner than the tree.
    calls: FxHashMap<u64, Site>,
    rules: FxHashSet<Arc<Rule>>,
    /// Whether code without unwind data is known to keep frame pointers, and so is not worth decoding.
    pub trusts_frame_pointers: bool,
}

impl UnwindTable {
    /// What was learnt of `address` before.
    pub fn cached(&mut self, address: u64, is_call: bool) -> Option<Site> {
        if is_call && let Some(site) = self.calls.get(&address) {
            return Some(site.clone());
        }
        let (_, found) = self.known.range(..=address).next_back()?;
        let site = found.addresses.contains(&address).then(|| found.site(address))?;
        if is_call && self.calls.len() < MAX_CACHED_CALLS {
            self.calls.insert(address, site.clone());
        }
        Some(site)
    }

    /// Works out the rule for `address`, and remembers it. `resumes_at` is where the frame will go
    /// on: the address itself for the innermost frame, the return address for the others. `None` if the
    /// file does not answer, or has to be opened first.
    pub fn learn(&mut self, elf: &Elf, address: u64, resumes_at: u64) -> Option<Site> {
        let had_sources = self.sources.is_some();
        let (derived, is_stalled) = attempt(|| self.derive(elf, address, resumes_at));
        if is_stalled || elf.source.has_missed() {
            self.sources.take_if(|_| !had_sources);
            return None;
        }
        let Found { rule, function, addresses } =
            derived.unwrap_or(Found::at(address, Rule::FramePointer, address));
        if self.known.len() >= MAX_CACHED_RANGES {
            self.known.clear();
            self.calls.clear();
            self.rules.clear();
        }
        let rule = self.rules.get(&rule).cloned().unwrap_or_else(|| Arc::new(rule));
        self.rules.insert(rule.clone());
        let found = Found { rule, function, addresses };
        let site = found.site(address);
        self.known.insert(found.addresses.start, found);
        Some(site)
    }

    /// About the memory that this takes.
    pub fn bytes(&self) -> usize {
        let sources = self.sources.as_ref().map_or(0, |(eh_frame, go)| {
            eh_frame.as_ref().map_or(0, EhFrame::bytes) + go.as_ref().map_or(0, GoTable::bytes)
        });
        sources + self.known.len() * 64 + self.calls.capacity() * 28 + self.rules.len() * 256
    }

    fn derive(&mut self, elf: &Elf, address: u64, resumes_at: u64) -> Result<Found> {
        let (eh_frame, go) =
            self.sources.get_or_insert_with(|| (EhFrame::read(elf), GoTable::read(elf).ok().flatten()));
        if let Some(go) = go
            && let Some(function) = go.function(&elf.source, address)?
            && let Some((size, addresses)) = go.frame_size(&elf.source, &function, address)?
        {
            let exact = || Rule::Exact { layout: arch::go_frame(size), is_signal: false };
            let rule = match (function.is_root, function.switches_stack) {
                (true, _) => Rule::Root,
                (false, true) => match &*go.name(&elf.source, &function).unwrap_or_default() {
                    b"runtime.morestack" => Rule::WaitingGoroutine,
                    // It lays its frame on the goroutine's stack as if the call into C had called it.
                    b"runtime.cgocallback" => exact(),
                    name if size == 0 || name == b"runtime.mcall" => Rule::Root,
                    _ => Rule::FramePointer,
                },
                (false, false) => exact(),
            };
            return Ok(Found { rule, function: function.address, addresses });
        }
        if let Some(eh_frame) = eh_frame
            && let Some(found) = eh_frame.rule(elf, address)?
        {
            return Ok(found);
        }
        let from_code =
            |start| arch::frame_from_code(start, |address, length| elf.read_at(address, length).ok());
        if elf.entry != 0
            && address.wrapping_sub(elf.entry) < arch::LOADER_ENTRY_BYTES
            && from_code(elf.entry).is_none()
        {
            return Ok(Found::at(address, Rule::Root, elf.entry));
        }
        if self.trusts_frame_pointers {
            return Ok(Found::at(address, Rule::FramePointer, address));
        }
        let around = resumes_at.checked_sub(arch::CALL_BYTES).filter(|_| resumes_at != address);
        if around
            .and_then(|start| elf.read_at(start, 32).ok())
            .is_some_and(|code| arch::is_planted_return(&code))
        {
            return Ok(Found::at(address, Rule::Planted, address));
        }
        Ok(Found::at(address, from_code(resumes_at).map_or(Rule::FramePointer, Rule::Guess), address))
    }
}
