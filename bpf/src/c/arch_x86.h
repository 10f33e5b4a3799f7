/* What is specific to x86-64. */
#pragma once

#define PAGE_BYTES 4096ULL
/* A leaf function may keep data this far below the stack pointer. */
#define RED_ZONE_BYTES 128

/* Part of the ptrace ABI, so its layout is fixed. */
struct pt_regs {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	u64 orig_ax, ip, cs, flags, sp, ss;
};

struct thread_struct {
	unsigned long fsbase;
} KERNEL_TYPE;

#define thread_pointer(task) ((task)->thread.fsbase)
#define regs_in_user_mode(regs) (((regs)->cs & 3) != 0)
#define regs_stack_pointer(regs) ((regs)->sp)
#define regs_frame_pointer(regs) ((regs)->bp)
/* Go keeps the running goroutine here. */
#define regs_goroutine(regs) ((regs)->r14)
