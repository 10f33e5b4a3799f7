/* What is specific to x86-64. */
#pragma once

#define PAGE_BYTES 4096ULL
#define KERNEL_STACK_BYTES 16384
/* A leaf function may keep data this far below the stack pointer. */
#define RED_ZONE_BYTES 128
/* With five-level paging too, the kernel maps nothing higher unless a program asks it to. */
#define USER_ADDRESS_BITS 47
/* What a return adds to the stack pointer that the function was entered with. */
#define RETURN_POP_BYTES 8
/* It is met in the interrupt that the kernel raises for its deferred work. */
#define IRQ_WORK_TRACEPOINT "irq_work_entry"
/* In thread_info.status. */
#define TS_COMPAT 0x2

/* Part of the ptrace ABI, so its layout is fixed. */
struct pt_regs {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	u64 orig_ax, ip, cs, flags, sp, ss;
};

struct thread_struct {
	unsigned long fsbase;
} KERNEL_TYPE;
struct thread_info___arch {
	u32 status;
} KERNEL_TYPE;
struct cfs_rq___arch {
	struct rq *rq;
} KERNEL_TYPE;
struct sched_entity___arch {
	struct cfs_rq___arch *cfs_rq;
} KERNEL_TYPE;
struct task_struct___arch {
	struct thread_info___arch thread_info;
	struct sched_entity___arch se;
} KERNEL_TYPE;

#define thread_pointer(task) ((task)->thread.fsbase)
#define regs_in_user_mode(regs) (((regs)->cs & 3) != 0)
#define regs_stack_pointer(regs) ((regs)->sp)
#define regs_instruction_pointer(regs) ((regs)->ip)
#define regs_frame_pointer(regs) ((regs)->bp)
/* In a task that has just trapped. */
#define regs_breakpoint_address(regs) ((regs)->ip - 1)
#define regs_flags(regs) ((regs)->flags)
/* Go keeps the running goroutine here. */
#define regs_goroutine(regs) ((regs)->r14)
#define regs_syscall_number(regs) ((regs)->orig_ax)

/* Whether a conditional branch jumps. `condition` is the low four bits of the `Jcc` opcode. */
static __always_inline bool regs_jump_is_taken(u64 flags, u64 condition)
{
	u64 carry = flags & 1, parity = flags >> 2 & 1, zero = flags >> 6 & 1;
	u64 sign = flags >> 7 & 1, overflow = flags >> 11 & 1, less = sign ^ overflow;
	u64 holds = overflow | carry << 1 | zero << 2 | (carry | zero) << 3 | sign << 4 | parity << 5 |
		    less << 6 | (less | zero) << 7;

	return (holds >> (condition >> 1 & 7) ^ condition) & 1;
}

/* Where a user function returns to. It holds only at the function's entry and at its exits. */
static __always_inline u64 regs_user_return_address(const struct pt_regs *regs)
{
	u64 address;

	bpf_probe_read_user(&address, sizeof(address), (void *)regs->sp);
	return address;
}

/* Where a kernel function that is still running returns to, given its stack pointer at entry. */
static __always_inline u64 kernel_return_address(u64 entry_stack_pointer)
{
	u64 address = 0;

	bpf_probe_read_kernel(&address, sizeof(address), (void *)entry_stack_pointer);
	return address;
}

/* Reads the six arguments of a system call from the `struct pt_regs` at a kernel address. */
static __always_inline void regs_read_syscall_arguments(u64 *values, u64 saved_registers)
{
	struct pt_regs *regs = (struct pt_regs *)saved_registers;
	struct {
		u64 r10, r9, r8, ax, cx, dx, si, di;
	} saved;

	bpf_probe_read_kernel(&saved, sizeof(saved), &regs->r10);
	values[0] = saved.di;
	values[1] = saved.si;
	values[2] = saved.dx;
	values[3] = saved.r10;
	values[4] = saved.r8;
	values[5] = saved.r9;
}

/* Whether the running task is in a 32-bit system call, whose numbers are different. */
static __always_inline bool current_in_compat_syscall(void)
{
	struct task_struct___arch *task = (void *)bpf_get_current_task_btf();

	return task->thread_info.status & TS_COMPAT;
}

/*
 * This CPU's preempt count. `location` is what `arch::PreemptCount` found in the BTF, or 0.
 *
 * The kernel exports the count's address only with CONFIG_KALLSYMS_ALL. But it lies at a known
 * distance from this CPU's run queue, and the running task points to that queue.
 */
static __always_inline u32 read_preempt_count(s64 location)
{
	struct task_struct___arch *task = (void *)bpf_get_current_task_btf();
	u32 count = 0;

	if (location && bpf_core_field_exists(task->se.cfs_rq)) {
		char *rq = (char *)BPF_CORE_READ(task, se.cfs_rq, rq);

		bpf_probe_read_kernel(&count, sizeof(count), rq + location);
	}
	return count;
}
