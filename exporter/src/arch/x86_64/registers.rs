//! The registers, by their DWARF numbers.

/// The frame pointer.
pub const FP: u8 = 6;
/// The stack pointer.
pub const SP: u8 = 7;
/// The instruction pointer, which is also DWARF's column for the return address.
pub const IP: u8 = 16;
/// The number of registers that unwinding follows.
pub const REGISTER_COUNT: usize = 17;

/// For each register, its index among the words of the kernel's `struct pt_regs`.
pub const IN_PT_REGS: [usize; REGISTER_COUNT] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
