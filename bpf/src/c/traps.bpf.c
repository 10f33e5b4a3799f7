/* Notes the latest processes that ran into a breakpoint which no uprobe owns. Such a process usually dies. */
#include "task.h"

#define SIGTRAP 5
#define SI_KERNEL 0x80
#define CODE_BYTES 16

struct kernel_siginfo_head {
	int signal, error, code;
};

struct trap {
	/* Written last. */
	u64 time;
	u64 address;
	u64 pid;
	char comm[COMM_BYTES];
	/* The aligned block that holds the breakpoint. */
	u8 code[CODE_BYTES];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct trap);
} traps SEC(".maps");

const volatile u32 slots = 1;
u32 noted;

/* A debugger takes its own traps before this tracepoint. */
SEC("raw_tp/signal_deliver")
int note_trap(u64 *ctx)
{
	struct kernel_siginfo_head info = {};

	if ((int)ctx[0] != SIGTRAP)
		return 0;
	bpf_probe_read_kernel(&info, sizeof(info), (void *)ctx[1]);
	if (info.code != SI_KERNEL)
		return 0;
	u32 slot = noted++ % slots;
	struct trap *trap = bpf_map_lookup_elem(&traps, &slot);
	struct task_struct *task = bpf_get_current_task_btf();
	struct settings *settings = get_settings();

	if (!trap || !settings)
		return 0;
	trap->address = regs_breakpoint_address((struct pt_regs *)bpf_task_pt_regs(task));
	trap->pid = task_pid(settings, task);
	bpf_core_read(trap->comm, COMM_BYTES, &task->group_leader->comm);
	bpf_probe_read_user(trap->code, CODE_BYTES, (void *)(trap->address & -CODE_BYTES));
	trap->time = bpf_ktime_get_ns();
	return 0;
}
