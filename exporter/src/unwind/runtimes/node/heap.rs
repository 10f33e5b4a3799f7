//! The plain objects of V8's heap: numbers, arrays and strings.

use crate::unwind::runtimes::{
    Target,
    target::{MAX_NAME_BYTES, Offset, number},
};

const FIRST_NON_STRING: u16 = 128;
/// A string may be made of others.
const MAX_PIECES: usize = 64;
const MAX_ARRAY_BYTES: u64 = 1 << 20;

/// Some characters of a string.
pub struct Piece {
    pub address: u64,
    pub length: u64,
    /// The bytes of a character.
    pub width: u64,
}

/// Whether a value is the pointer to an object.
pub fn is_object(value: u64) -> bool {
    value & 7 == 1 && pilotlight_bpf::recipe::may_be_pointer(value - 1)
}

/// The value of a small integer.
pub fn integer(value: u64) -> Option<u32> {
    (value as u32 == 0).then_some((value >> 32) as u32)
}

/// One process's heap.
#[derive(Clone, Copy)]
pub struct Heap<'a>(pub &'a dyn Target);

impl Heap<'_> {
    pub fn type_of(self, object: u64) -> Option<u16> {
        let map = self.0.word(Some(object).filter(|&own| is_object(own))?, -1)?;
        self.0.u16(Some(map).filter(|&own| is_object(own))?, 11)
    }

    /// The object in a field, if it is of that type.
    pub fn field(self, object: u64, field: impl Offset, wanted: u16) -> Option<u64> {
        self.0.word(object, field).filter(|&value| self.type_of(value) == Some(wanted))
    }

    /// The address of an array's element.
    pub fn element_at(self, array: u64, index: u64) -> Option<u64> {
        (index < integer(self.0.word(array, 7)?)?.into()).then(|| (15 + 8 * index).added_to(array))
    }

    /// An element. A weak reference has one more bit set.
    pub fn element(self, array: u64, index: u64) -> Option<u64> {
        Some(self.0.word(self.element_at(array, index)?, 0)? & !2)
    }

    /// The content of an array of bytes. `undefined`, which may stand in its place, has no length.
    pub fn bytes(self, array: u64) -> Option<Vec<u8>> {
        let length = integer(self.0.word(Some(array).filter(|&own| is_object(own))?, 7)?)?;
        self.0.bytes(array, 15, length.into(), MAX_ARRAY_BYTES)
    }

    /// A string, or as much of it as a name may have.
    pub fn text(self, string: u64) -> Option<String> {
        let mut units = Vec::new();
        for Piece { address, length, width } in self.pieces(string)? {
            let length = length.min(MAX_NAME_BYTES - units.len() as u64);
            units.extend(
                self.0
                    .read(address, (length * width) as usize)?
                    .chunks_exact(width as usize)
                    .map(|unit| number(unit) as u16),
            );
        }
        Some(String::from_utf16_lossy(&units))
    }

    /// Where a string's characters lie, in order.
    pub fn pieces(self, string: u64) -> Option<Vec<Piece>> {
        // Each with the characters to skip, and the most to take.
        let (mut pending, mut pieces) = (vec![(string, 0, u64::MAX)], Vec::new());
        for _ in 0..MAX_PIECES {
            let Some((string, skip, most)) = pending.pop() else { return Some(pieces) };
            let kind = self.type_of(string).filter(|&kind| kind < FIRST_NON_STRING)?;
            let (length, width) =
                (u64::from(self.0.u32(string, 11)?).min(most), if kind & 8 == 0 { 2 } else { 1 });
            let (first, second) = (|| self.0.word(string, 15), || self.0.word(string, 23));
            let mut found =
                |start: u64| pieces.push(Piece { address: (skip * width).added_to(start), length, width });
            match kind & 7 {
                0 => found(string + 15),
                1 => pending.extend([(second()?, 0, u64::MAX), (first()?, 0, u64::MAX)]),
                // An external string, unless only its owner knows where the characters are.
                2 if kind & 0x10 == 0 => found(second()?),
                3 => pending.push((first()?, integer(second()?)?.into(), length)),
                5 => pending.push((first()?, skip, most)),
                _ => return None,
            }
        }
        None
    }
}
