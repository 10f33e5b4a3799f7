//! The bounds on a file, and the checks that keep the parser from a hostile one.

use super::Mistake;

/// The largest file that is read.
pub const MAX_BYTES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 32;
/// The most that a document may weigh with its aliases written out.
pub const MAX_WEIGHT: usize = 4 << 20;
/// What a node weighs besides its text.
pub const NODE_WEIGHT: usize = 32;
pub const TOO_HEAVY: &str = "the document holds too many values once its aliases are written out; use fewer";
pub const TOO_DEEP: &str =
    "nested more than 32 levels deep; check the brackets, and that no alias is inside its own anchor";
/// Enough for the most probes that are allowed, written as JSON.
const MAX_OPEN_BRACKETS: usize = 4096;
const PIECE: usize = 64 << 10;

/// The parser's time for each token grows with the brackets that are open, and it has no bound of its
/// own. A bracket counts as open for good once a quote, comment or tag may hide its partner.
pub(super) fn check_brackets(text: &str) -> Result<(), Mistake> {
    let (mut open, mut for_good, mut line) = (0, 0, 1);
    for byte in text.bytes() {
        match byte {
            b'[' | b'{' if open == MAX_OPEN_BRACKETS => return Err(Mistake::new(line, "", TOO_DEEP)),
            b'[' | b'{' => open += 1,
            b']' | b'}' if open > for_good => open -= 1,
            b'"' | b'\'' | b'#' | b'!' => for_good = open,
            b'\n' => line += 1,
            _ => {}
        }
    }
    Ok(())
}

/// The parser holds all of a document's events, of 100 bytes each, before it shows the first. So a
/// long file is tried in ever longer pieces. A mistake that two of them share is not due to the cut.
pub(super) fn check_in_pieces(
    text: &str,
    mistake_in: impl Fn(&str) -> Option<Mistake>,
) -> Result<(), Mistake> {
    let mut last = None;
    for end in (PIECE..text.len()).step_by(PIECE) {
        match text.get(..end).and_then(&mistake_in) {
            Some(mistake) if Some(&mistake) == last.as_ref() => return Err(mistake),
            mistake => last = mistake,
        }
    }
    Ok(())
}
