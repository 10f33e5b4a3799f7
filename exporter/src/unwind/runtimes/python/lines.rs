//! CPython's line tables. Each function gives the line of the bytecode at a byte offset, as a distance from
//! the function's first line.

/// 3.9: pairs of how many bytes to pass, and what the line then changes by.
pub fn by_increments(table: &[u8], offset: u64) -> Option<i64> {
    let mut start = 0;
    let passed = table.chunks_exact(2).take_while(|pair| {
        start += u64::from(pair[0]);
        start <= offset
    });
    Some(passed.map(|pair| i64::from(pair[1] as i8)).sum())
}

/// 3.10: pairs of a range's length, and what its line differs by. -128 is a range with no line.
pub fn by_ranges(table: &[u8], offset: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    table.chunks_exact(2).find_map(|pair| {
        end += u64::from(pair[0]);
        line += Some(pair[1] as i8).filter(|&change| change != i8::MIN).map_or(0, i64::from);
        (offset < end).then_some(line)
    })
}

/// 3.11 and later: only an entry's first byte has its top bit set. It has the entry's form, and for how many
/// bytecodes of two bytes it holds.
pub fn by_locations(table: &[u8], offset: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0_i64);
    table.chunk_by(|_, next| next & 0x80 == 0).find_map(|entry| {
        end += 2 * (u64::from(entry[0] & 7) + 1);
        line += match entry[0] >> 3 & 15 {
            form @ 10..=12 => i64::from(form - 10),
            13 | 14 => signed(&entry[1..]),
            _ => 0,
        };
        (offset < end).then_some(line)
    })
}

/// Six bits a byte, the lowest first; the seventh says that more follow. The lowest of all is the sign.
fn signed(bytes: &[u8]) -> i64 {
    let length = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1).min(6);
    let value = bytes[..length].iter().rev().fold(0, |sum, byte| sum << 6 | i64::from(byte & 0x3f));
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}
