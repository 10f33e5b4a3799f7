//! The registers of x86-64, by their DWARF numbers.

/// The frame pointer.
pub const FP: u8 = 6;
/// The stack pointer.
pub const SP: u8 = 7;
/// The return address, and so the instruction pointer.
pub const IP: u8 = 16;
/// The number of registers that unwinding follows.
pub const COUNT: usize = 17;

/// For each register, its index in the kernel's `struct pt_regs`.
pub const IN_PT_REGS: [usize; COUNT] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
