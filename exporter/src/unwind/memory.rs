//! Reads the memory of sampled processes, within limits. Each read is a round trip to the reader process.

use std::cell::{Cell, RefCell};

use rustc_hash::FxHashMap;

use crate::{
    files::{MEMORY_BYTES, MEMORY_RANGES},
    host::{Host, files::Owner},
    model::SECOND,
};

const PAGE_BYTES: u64 = 4096;
const MAX_PAGES: usize = 128;
/// A process is granted a read in this many nanoseconds, and may save up a second's worth.
const READ_INTERVAL: u64 = 100_000;

/// The pages that were read for the batch at hand, by process and address.
#[derive(Default)]
pub struct Pages(RefCell<FxHashMap<(u64, u64), Page>>);

/// `None` if it cannot be read.
type Page = Option<Vec<u8>>;

/// How much one process may still be read: the time up to which its grant is spent.
#[derive(Default)]
pub struct Allowance(Cell<u64>);

/// The memory of one process.
pub struct ProcessMemory<'a> {
    pub host: &'a Host,
    pub owner: Owner,
    pub serial: u64,
    pub pages: &'a Pages,
    pub allowance: &'a Allowance,
    pub now: u64,
}

impl Pages {
    /// The samples of a new batch are younger than all pages.
    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}

impl ProcessMemory<'_> {
    /// Exactly `length` bytes.
    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let (end, mut bytes) = (address.checked_add(length as u64)?, Vec::new());
        if length > PAGE_BYTES as usize {
            for start in (address..end).step_by(MEMORY_BYTES) {
                bytes.extend(self.ask(&[(start, MEMORY_BYTES.min((end - start) as usize))]).pop()??);
            }
            return Some(bytes);
        }
        let mut pages = self.pages.0.borrow_mut();
        if pages.len() >= MAX_PAGES {
            pages.clear();
        }
        for start in (address - address % PAGE_BYTES..end).step_by(PAGE_BYTES as usize) {
            let read = || self.ask(&[(start, PAGE_BYTES as usize)]).pop()?;
            let page = pages.entry((self.serial, start)).or_insert_with(read).as_ref()?;
            bytes.extend(&page[address.saturating_sub(start) as usize..PAGE_BYTES.min(end - start) as usize]);
        }
        Some(bytes)
    }

    /// Ranges of up to a page each, as they are now.
    pub fn read_each(&self, ranges: &[(u64, usize)]) -> Vec<Option<Vec<u8>>> {
        let longest = ranges.iter().map(|(_, length)| *length).max().unwrap_or(0);
        let at_once = (MEMORY_BYTES / longest.max(1)).clamp(1, MEMORY_RANGES);
        ranges.chunks(at_once).flat_map(|some| self.ask(some)).collect()
    }

    fn ask(&self, ranges: &[(u64, usize)]) -> Vec<Option<Vec<u8>>> {
        let spent = self.allowance.0.get().max(self.now) + READ_INTERVAL;
        let answer = (spent <= self.now + SECOND).then(|| {
            self.allowance.0.set(spent);
            self.host.read_memory(self.owner.pid, self.owner.tid, ranges).ok()
        });
        answer.flatten().unwrap_or_else(|| vec![None; ranges.len()])
    }
}
