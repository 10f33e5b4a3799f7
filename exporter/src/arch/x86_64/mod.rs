//! x86-64, with the System V calling convention.

mod decode;
mod elf;
mod epilogue;
mod frames;
pub mod jit;
mod registers;
mod syscalls;
mod usdt;

pub(super) use self::decode::{decode, go_stack_check_end, may_be_entered_at};
pub use self::{
    decode::{
        BREAKPOINT, CALL_BYTES, INSTRUCTION_ALIGNMENT, MAX_INSTRUCTION_BYTES, is_ftrace_hook,
        is_planted_return, thunk,
    },
    elf::{
        ELF_MACHINE, HUGE_PAGE_BYTES, LIBRARY_DIRECTORY, PLT_ENTRY_BYTES, RELATIVE_RELOCATION, pointer_slot,
        relocate, transfers,
    },
    epilogue::frame_from_code,
    frames::{
        FRAME_POINTER_FRAME, LOADER_ENTRY_BYTES, caller_address, go_frame, is_outermost, unfinished_frames,
    },
    registers::{FP, IN_PT_REGS, IP, REGISTER_COUNT, SP},
    syscalls::{syscall_event, syscall_name, syscall_number},
    usdt::{usdt_arguments, usdt_operand},
};
