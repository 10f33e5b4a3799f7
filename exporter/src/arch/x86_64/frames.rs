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

/// The frames that generated code may be building. In a method that calls nothing, HotSpot lays one out as Go
/// does, copies the stack pointer to the frame pointer, and only then adds the frame's size, which is small.
pub fn unfinished_frames(registers: &[Option<u64>]) -> impl Iterator<Item = FrameLayout> {
    let is_between = registers[usize::from(FP)] == registers[usize::from(SP)];
    [24, 40, 56, 72].into_iter().filter(move |_| is_between).map(go_frame)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_unfinished_only_while_the_frame_pointer_equals_the_stack_pointer() {
        let smallest = |rbp| {
            let mut registers = [None; REGISTER_COUNT];
            (registers[usize::from(SP)], registers[usize::from(FP)]) = (Some(0x7000), Some(rbp));
            unfinished_frames(&registers).next()
        };
        // After `sub rsp, 0x18; mov [rsp + 0x10], rbp; mov rbp, rsp`.
        let restores = [(IP, Value::AtFrame(-8)), (FP, Value::AtFrame(-16))].into();
        assert_eq!(smallest(0x7000), Some(FrameLayout { frame: Value::Register(SP, 0x20), restores }));
        assert_eq!(smallest(0x7010), None);
    }
}
