/* Times a softirq's handler. Its calls never change CPU, so one start for each CPU is enough. */
#pragma once

#include "probe_timing.h"

/* Whether the programs are on the tracepoints of NET_RX, and so can measure what `net_rx.h` has. */
const volatile bool can_time_receiving;

static __always_inline void raise_net_rx(void)
{
	struct cpu_state *cpu = this_cpu();

	/* The wait runs from the first of the raises that one run answers. */
	if (cpu && !cpu->receive.raised && cpu->calls >= cpu->receiving.next)
		cpu->receive.raised = bpf_ktime_get_ns();
}

static __always_inline void enter_softirq(bool is_ours)
{
	struct cpu_state *cpu = this_cpu();

	if (!cpu)
		return;
	if (!is_ours) {
		cpu->passed++;
		return;
	}
	u64 number = cpu->calls++;
	u64 is_timed = cpu->weight = take_turn(&cpu->timing, number);

	if (can_time_receiving) {
		u64 weight = take_turn(&cpu->receiving, number);

		begin_receiving(&cpu->receive, weight);
		is_timed |= weight;
	}
	cpu->start = is_timed ? bpf_ktime_get_ns() : 0;
}

/* Out of line, so that the other calls need none of its registers and stack. */
static __noinline void send_slow_softirq(void *ctx, u64 weight, u64 duration, u32 series)
{
	struct stack_cause cause = { .weight = weight, .duration = duration, .detail = { series } };

	if (keeps_stack(&cause))
		send_kernel_stack(ctx, &cause);
}

static __always_inline void leave_softirq(void *ctx)
{
	u32 number = bpf_get_smp_processor_id();
	struct cpu_state *cpu = bpf_map_lookup_elem(&cpus, &number);

	if (!cpu || !cpu->start)
		return;
	u64 duration = time_since(cpu->start), weight = cpu->weight;

	if (can_time_receiving)
		end_receiving(&cpu->receive, number, cpu->start, duration);
	cpu->start = 0;
	if (!weight)
		return;
	u32 series = series_of(NULL);

	record(number, series, duration, weight);
	if (is_slow(duration))
		send_slow_softirq(ctx, weight, duration, series);
}
