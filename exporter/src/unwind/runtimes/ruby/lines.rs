//! Ruby's line tables: a list of lines, and a bit for each word of bytecode that says whether the next one starts there.

use crate::unwind::runtimes::{Target, target::Offset};

/// The first words have their count stored outright, in 7 bits each.
const IMMEDIATE: u64 = 54;
const BLOCK_WORDS: u64 = 512;
const BLOCK_BYTES: u64 = 80;
const ENTRY_BYTES: u64 = 12;

/// The line of a word of bytecode. `table` is the address of `insns_info`.
pub fn line_at(target: &dyn Target, table: u64, word: u64) -> Option<u32> {
    let (lines, count, bits) = (target.word(table, 0)?, target.u32(table, 16)?, target.word(table, 24)?);
    let started = match word.checked_sub(IMMEDIATE) {
        _ if count == 1 => 1,
        None => target.word(bits, word / 9 * 8)? >> (word % 9 * 7) & 0x7f,
        Some(later) => {
            // A block has the count before it, that before each of its 64 bits in 9 bits, and the bits.
            let block =
                target.words((IMMEDIATE / 9 * 8 + later / BLOCK_WORDS * BLOCK_BYTES).added_to(bits), 10)?;
            let (part, bit) = (later % BLOCK_WORDS / 64, later % 64);
            let before_part = part.checked_sub(1).map_or(0, |index| block[1] >> (index * 9) & 0x1ff);
            u64::from(block[0] as u32)
                + before_part
                + u64::from((block[2 + part as usize] << (63 - bit)).count_ones())
        }
    };
    target.u32(lines, started.checked_sub(1).filter(|&index| index < count.into())? * ENTRY_BYTES)
}
