/*
 * Times the calls of one function. Each probe loads its own copy with one pair of programs, and
 * the verifier removes the features that its constants turn off.
 */
#include "probe_nesting.h"
#include "probe_softirq.h"

static __always_inline int enter_kernel_function(void *ctx, u64 frame)
{
	struct call_key key = { .probe = probe_id, .frame = frame };

	if (vector != NO_VECTOR) {
		enter_softirq(true, false);
		return 0;
	}
	u64 *running = mark_running(ctx);

	if (running) {
		begin_call(&key, argument_count ? address_of(ctx) : 0);
		*running = 0;
		return 0;
	}
	struct cpu_state *cpu = this_cpu();

	if (cpu)
		cpu->nested++;
	return 0;
}

static __always_inline int leave_kernel_function(void *ctx, u64 frame)
{
	struct call_key key = { .probe = probe_id, .frame = frame };

	if (vector != NO_VECTOR) {
		leave_softirq(ctx, false);
		return 0;
	}
	u64 *running = mark_running(ctx);

	if (running) {
		leave_call(ctx, &key, 0, 0);
		*running = 0;
	}
	return 0;
}

/* The context lies in the trampoline's frame, which spans the call. */
SEC("fentry")
int probe_fentry(void *ctx)
{
	return enter_kernel_function(ctx, (u64)ctx);
}

SEC("fexit")
int probe_fexit(void *ctx)
{
	return leave_kernel_function(ctx, (u64)ctx);
}

SEC("kprobe")
int probe_kprobe(struct pt_regs *regs)
{
	return enter_kernel_function(regs, regs_stack_pointer(regs));
}

SEC("kretprobe")
int probe_kretprobe(struct pt_regs *regs)
{
	return leave_kernel_function(regs, regs_stack_pointer(regs) - RETURN_POP_BYTES);
}

SEC("raw_tp/softirq_entry")
int probe_softirq(u64 *ctx)
{
	enter_softirq((u32)ctx[0] == vector, false);
	return 0;
}

SEC("raw_tp/softirq_exit")
int probe_softirq_end(u64 *ctx)
{
	if ((u32)ctx[0] == vector)
		leave_softirq(ctx, false);
	return 0;
}

SEC("raw_tp/softirq_raise")
int net_rx_raised(u64 *ctx)
{
	if ((u32)ctx[0] == NET_RX_SOFTIRQ)
		raise_net_rx();
	return 0;
}

SEC("raw_tp/softirq_entry")
int net_rx_entered(u64 *ctx)
{
	enter_softirq((u32)ctx[0] == NET_RX_SOFTIRQ, true);
	return 0;
}

SEC("raw_tp/softirq_exit")
int net_rx_left(u64 *ctx)
{
	if ((u32)ctx[0] == NET_RX_SOFTIRQ)
		leave_softirq(ctx, true);
	return 0;
}

__noinline int departs(u64 site, u64 flags)
{
	return (site & (SITE_LEAVES | SITE_LOOPS)) &&
	       (!(site & SITE_CONDITIONAL) || regs_jump_is_taken(flags, site >> CONDITION_SHIFT));
}

/*
 * At a function's entry and at each of its exits, the stack pointer is the same. A jump that only
 * looked like an exit has another, and finds no call.
 */
static __always_inline int meet_uprobe(struct pt_regs *regs)
{
	u64 site = bpf_get_attach_cookie(regs), sp = regs_stack_pointer(regs);
	struct call_key key = { .probe = probe_id, .process = bpf_get_current_pid_tgid() >> 32, .frame = sp };
	struct cpu_state *cpu = this_cpu();

	if (cpu)
		add_to(&cpu->traps, 1, OWN_CPU);
	if (site & SITE_GO) {
		/* A goroutine starts with the bounds of its stack. */
		key.goroutine = regs_goroutine(regs);
		key.frame = read_user_word(key.goroutine + sizeof(u64)) - sp;
	}
	if (site & SITE_ENTERS)
		begin_call(&key, regs_user_return_address(regs));
	if (departs(site, regs_flags(regs)))
		leave_call(regs, &key, site, site & SITE_FOREIGN ? regs_user_return_address(regs) : 0);
	return 0;
}

SEC("uprobe")
int probe_uprobe(struct pt_regs *regs)
{
	return meet_uprobe(regs);
}

SEC("uprobe.multi")
int probe_uprobes(struct pt_regs *regs)
{
	return meet_uprobe(regs);
}
