/*
 * Times the calls of one function, or one span. Each probe loads its own copy with one pair of programs, and
 * the verifier removes the features that its constants turn off.
 */
#include "probe_nesting.h"
#include "probe_softirq.h"
#include "probe_span.h"

static __always_inline int enter_kernel_function(void *ctx, u64 frame)
{
	struct call_key key = { .probe = probe_id, .frame = frame };

	if (vector != NO_VECTOR) {
		enter_softirq(true, false);
		return 0;
	}
	u64 *running = mark_running(ctx);

	if (running) {
		begin_call(&key, 0, by_arguments ? address_of(ctx) : 0, 0);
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
		leave_call(ctx, &key, 0, 0, true);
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

static __always_inline int meet_kernel_point(void *ctx, u64 site)
{
	u64 *running = mark_running(ctx);
	struct cpu_state *cpu = this_cpu();

	if (running) {
		meet_point(ctx, site, 0, true);
		*running = 0;
	} else if (cpu) {
		add_to(&cpu->nested, 1, OWN_CPU);
	}
	return 0;
}

/* What the cookies of the two points would be. */
const volatile u64 from_site, to_site;

SEC("fentry")
int span_from(void *ctx)
{
	return meet_kernel_point(ctx, from_site);
}

SEC("fentry")
int span_to(void *ctx)
{
	return meet_kernel_point(ctx, to_site);
}

SEC("kprobe")
int span_kprobe(void *ctx)
{
	return meet_kernel_point(ctx, bpf_get_attach_cookie(ctx));
}

SEC("tracepoint")
int span_tracepoint(void *ctx)
{
	meet_kernel_point(ctx, bpf_get_attach_cookie(ctx));
	/* Returning 0 would hide the event from every other user of perf. */
	return 1;
}

__noinline int departs(u64 site, u64 flags)
{
	return (site & (SITE_LEAVES | SITE_LOOPS | SITE_JUMPS | SITE_RETURNED)) &&
	       (!(site & SITE_CONDITIONAL) || regs_jump_is_taken(flags, site >> CONDITION_SHIFT));
}

static __always_inline u64 read_user_word(u64 address)
{
	u64 word;

	bpf_probe_read_user(&word, sizeof(word), (void *)address);
	return word;
}

/*
 * At a function's entry and at each of its exits, the stack pointer is the same. A jump that only
 * looked like an exit has another, and finds no call.
 */
static __always_inline int meet_uprobe(struct pt_regs *regs)
{
	u64 site = bpf_get_attach_cookie(regs), returns_to = 0;
	u64 sp = regs_stack_pointer(regs) - (site & SITE_RETURNED ? RETURN_POP_BYTES : 0);
	u64 goroutine = regs_goroutine(regs);

	if (is_span) {
		meet_point(regs, site, site & SITE_GO ? goroutine : 0, false);
		return 0;
	}
	struct call_key key = { .probe = probe_id, .process = bpf_get_current_pid_tgid() >> 32, .frame = sp };
	struct cpu_state *cpu = this_cpu();

	if (cpu)
		add_to(&cpu->traps, 1, OWN_CPU);
	if (site & SITE_GO) {
		/* A goroutine starts with the bounds of its stack. */
		key.goroutine = goroutine;
		key.frame = read_user_word(key.goroutine + sizeof(u64)) - sp;
	}
	if (site & (SITE_ENTERS | SITE_FOREIGN))
		returns_to = regs_user_return_address(regs);
	else if (site & SITE_RETURNED)
		returns_to = regs_instruction_pointer(regs);
	if (site & SITE_ENTERS)
		begin_call(&key, site, by_arguments ? address_of(regs) : 0, returns_to);
	if (departs(site, regs_flags(regs)))
		leave_call(regs, &key, site, returns_to, false);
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
