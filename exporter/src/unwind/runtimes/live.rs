//! A running process as a [`Target`].

use std::ops::Range;

use super::{Target, builds::Build};
use crate::unwind::memory::ProcessMemory;

pub struct Live<'a> {
    pub memory: &'a ProcessMemory<'a>,
    pub build: &'a Build,
    /// From the file's addresses to the process's.
    pub bias: u64,
}

impl Live<'_> {
    fn moved(&self, range: Range<u64>) -> Range<u64> {
        range.start.wrapping_add(self.bias)..range.end.wrapping_add(self.bias)
    }
}

impl Target for Live<'_> {
    fn symbol(&self, name: &'static str) -> Option<Range<u64>> {
        Some(self.moved(self.build.symbol(name)?))
    }

    fn function(&self, address: u64) -> Vec<Range<u64>> {
        let parts = self.build.function(address.wrapping_sub(self.bias));
        parts.into_iter().map(|part| self.moved(part)).collect()
    }

    fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.memory.read(address, length)
    }

    fn read_each(&self, ranges: &[(u64, usize)]) -> Vec<Option<Vec<u8>>> {
        self.memory.read_each(ranges)
    }
}
