//! Where the function around an address begins and ends, in a stripped file too.

use std::ops::Range;

use super::eh_frame::EhFrame;
use crate::binary::Elf;

/// The extents of one file's functions, from its unwind data.
pub struct Extents(Option<EhFrame>);

impl Extents {
    /// Reads the index.
    pub fn of(elf: &Elf) -> Self {
        Self(EhFrame::read(elf))
    }

    /// The addresses of the function that holds `address`; `None` if it has no unwind data.
    pub fn around(&mut self, elf: &Elf, address: u64) -> Option<Range<u64>> {
        self.0.as_mut()?.extent(elf, address).ok()?
    }
}
