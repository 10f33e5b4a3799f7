//! What a runtime may know of its process.

use std::ops::Range;

/// The longest name or path that is read.
pub const MAX_NAME_BYTES: u64 = 1024;

/// A process, and the file that holds its runtime. All addresses are the process's.
pub trait Target {
    /// A symbol that the file exports, or a section of the file if the name starts with a dot.
    fn symbol(&self, name: &'static str) -> Option<Range<u64>>;

    /// The function at an address of the file, and the part that the compiler has moved away from it.
    fn function(&self, address: u64) -> Vec<Range<u64>>;

    /// Exactly `length` bytes. Neighbouring reads are cheap.
    fn read(&self, address: u64, length: usize) -> Option<Vec<u8>>;

    /// The same for short ranges that lie far apart, all at once.
    fn read_each(&self, ranges: &[(u64, usize)]) -> Vec<Option<Vec<u8>>>;
}

/// A field of a structure: its offset, which may be negative.
pub trait Offset: Copy {
    fn added_to(self, base: u64) -> u64;
}

impl Offset for u64 {
    fn added_to(self, base: u64) -> u64 {
        base.wrapping_add(self)
    }
}

impl Offset for i16 {
    fn added_to(self, base: u64) -> u64 {
        base.wrapping_add_signed(self.into())
    }
}

impl Offset for i32 {
    fn added_to(self, base: u64) -> u64 {
        base.wrapping_add_signed(self.into())
    }
}

impl dyn Target + '_ {
    /// The parts of a function that the file exports. That takes a while, so a recipe should not wait for it.
    pub fn exported_function(&self, name: &'static str) -> Vec<Range<u64>> {
        self.symbol(name).map(|own| self.function(own.start)).unwrap_or_default()
    }

    /// The unsigned number of up to 8 bytes at an address.
    pub fn number(&self, address: u64, bytes: usize) -> Option<u64> {
        Some(number(&self.read(address, bytes)?))
    }

    pub fn word(&self, base: u64, field: impl Offset) -> Option<u64> {
        self.number(field.added_to(base), 8)
    }

    pub fn u32(&self, base: u64, field: impl Offset) -> Option<u32> {
        Some(self.number(field.added_to(base), 4)? as u32)
    }

    pub fn u16(&self, base: u64, field: impl Offset) -> Option<u16> {
        Some(self.number(field.added_to(base), 2)? as u16)
    }

    /// `length` bytes of a field, unless that is more than `most`.
    pub fn bytes(&self, base: u64, field: impl Offset, length: u64, most: u64) -> Option<Vec<u8>> {
        self.read(field.added_to(base), (length <= most).then_some(length as usize)?)
    }

    /// `count` words.
    pub fn words(&self, address: u64, count: usize) -> Option<Vec<u64>> {
        Some(self.read(address, count.checked_mul(8)?)?.chunks_exact(8).map(number).collect())
    }

    /// A short string that ends in a NUL.
    pub fn c_text(&self, address: u64) -> Option<Vec<u8>> {
        const PIECE: u64 = 16;
        let mut text = Vec::new();
        while text.len() < 128 {
            // No piece reaches into a page that the string does not.
            let at = address.checked_add(text.len() as u64)?;
            let piece = self.read(at, (PIECE - at % PIECE) as usize)?;
            text.extend(piece.iter().take_while(|&&byte| byte != 0));
            if piece.contains(&0) {
                break;
            }
        }
        Some(text)
    }
}

/// A little-endian number of up to 8 bytes.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}
