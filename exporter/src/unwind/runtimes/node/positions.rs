//! V8's tables from an offset in code to a position in a script.

use gimli::{EndianSlice, LittleEndian, leb128};

/// A position in a script, and the inlined call that it lies in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position(pub u64);

impl Position {
    /// In characters. `None` if it is unknown, or in V8's own source.
    pub fn offset(self) -> Option<u32> {
        ((self.0 >> 1) as u32 & 0x3fff_ffff).checked_sub(1).filter(|_| self.0 & 1 == 0)
    }

    /// The index among the code's inlined calls.
    pub fn inlined(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// The position of the last entry that starts at or before `offset`. An entry is two changes, each with its sign
/// in its lowest bit. That of the offset has none, and the bit says something else.
pub fn position_at(table: &[u8], offset: u64) -> Option<Position> {
    let mut table = EndianSlice::new(table, LittleEndian);
    let (mut start, mut position) = (0_u64, 0_u64);
    let entries = std::iter::from_fn(|| {
        start = start.saturating_add(leb128::read::unsigned(&mut table).ok()? >> 1);
        let change = leb128::read::unsigned(&mut table).ok()?;
        position = position.wrapping_add(change >> 1 ^ (change & 1).wrapping_neg());
        Some((start, Position(position)))
    });
    entries.take_while(|(start, _)| *start <= offset).last().map(|(_, position)| position)
}
