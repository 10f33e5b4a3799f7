//! The frames that follow a convention, and so need no unwind data.

use gimli::{Register, RegisterRule};

use super::registers::{FP, IP, REGISTER_COUNT, SP};
use crate::arch::{FrameLayout, Value};

/// The dynamic loader's `_start` has no unwind data; its calls lie this close to the entry point.
pub const LOADER_ENTRY_BYTES: u64 = 0x40;

/// A function that has pushed its caller's frame pointer, and points its own there.
pub static FRAME_POINTER_FRAME: FrameLayout<[(u8, Value); 2]> = FrameLayout {
    frame: Value::Register(FP, 16),
    restores: [(IP, Value::AtFrame(-8)), (FP, Value::AtFrame(-16))],
};

/// A Go function whose table gives this frame size. If it has a frame at all, it keeps its caller's
/// frame pointer just below the return address.
pub fn go_frame(size: u32) -> FrameLayout {
    FrameLayout {
        frame: Value::Register(SP, i64::from(size) + 8),
        restores: FRAME_POINTER_FRAME.restores[..if size == 0 { 1 } else { 2 }].into(),
    }
}

/// Whether a row of unwind data, given as each register's rule, is of a frame with no caller. A call
/// puts the return address on the stack, so every other frame has a rule for it.
pub fn is_outermost(rule_of: impl Fn(Register) -> Option<RegisterRule<usize>>) -> bool {
    matches!(rule_of(Register(IP.into())), None | Some(RegisterRule::Undefined))
}

/// Where a caller resumes, given the registers that were restored for it.
pub fn caller_address(restored: &[Option<u64>; REGISTER_COUNT]) -> Option<u64> {
    restored[usize::from(IP)]
}
