//! What language runtimes do differently on each processor.

use std::ops::Range;

use super::registers::{FP, IP, REGISTER_COUNT, SP};

/// HotSpot's interpreter keeps the address of the running bytecode here, and before it has built a frame, the
/// caller's stack pointer.
pub const HOTSPOT_BYTECODE: u8 = 13;
/// It has the return address here while it makes room for the local variables.
pub const HOTSPOT_RETURN_ADDRESS: u8 = 0;
/// The instruction with which compiled code gives the frame pointer back, one before its frame is gone.
pub const POP_FRAME_POINTER: [u8; 1] = [0x5d];
/// A frame's size is a multiple of this.
pub const STACK_ALIGNMENT: u64 = 16;
/// What YJIT's entry pushes before any compiled code runs.
pub const YJIT_FRAME_BYTES: u64 = 24;
/// From the thread pointer: the table of the thread's blocks of thread-local variables, in glibc and musl.
pub const TLS_TABLE: i32 = 8;
/// From the thread pointer: the C library's record of the thread, whose address is what `pthread_self` gives.
pub const THREAD_RECORD: Range<i32> = 0..0x520;

/// Whether a function has pushed nothing since it was called, or an even number of words.
pub fn may_be_frameless(sp: u64) -> bool {
    sp % STACK_ALIGNMENT == 8
}

/// The caller's registers after a return that leaves the stack pointer at `sp`. `word` reads the stack.
/// With `pops_frame_pointer`, that was pushed first thing.
pub fn returned(
    mut registers: [Option<u64>; REGISTER_COUNT],
    sp: u64,
    pops_frame_pointer: bool,
    word: impl Fn(u64) -> Option<u64>,
) -> Option<[Option<u64>; REGISTER_COUNT]> {
    registers[usize::from(IP)] = Some(word(sp.checked_sub(8)?)?);
    registers[usize::from(SP)] = Some(sp);
    if pops_frame_pointer {
        registers[usize::from(FP)] = word(sp.checked_sub(16)?);
    }
    Some(registers)
}
