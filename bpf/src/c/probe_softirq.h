/* Times a softirq's handler. Its calls never change CPU, so one start for each CPU is enough. */
#pragma once

#include "probe_timing.h"

/* Below, `is_net_rx` is a constant: whether the program is one of those on the tracepoints of NET_RX. */

static __always_inline void raise_net_rx(void)
{
	struct cpu_state *cpu = this_cpu();

	/* The wait runs from the first of the raises that one run answers. */
	if (cpu && !cpu->receive.raised && cpu->calls >= cpu->receiving.next)
		cpu->receive.raised = bpf_ktime_get_ns();
}

static __always_inline void enter_softirq(bool is_ours, bool is_net_rx)
{
	struct cpu_state *cpu = this_cpu();

	if (!cpu)
		return;
	if (unlikely(!is_ours)) {
		cpu->passed++;
		return;
	}
	u64 number = cpu->calls++;
	u64 is_timed = cpu->weight = take_turn(&cpu->timing, number);

	if (is_net_rx) {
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

static __always_inline void leave_softirq(void *ctx, bool is_net_rx)
{
	u32 number = bpf_get_smp_processor_id();
	struct cpu_state *cpu = bpf_map_lookup_elem(&cpus, &number);
	struct net_rx_row *row = (void *)cpu;

	if (!cpu || !cpu->start)
		return;
	u64 duration = time_since(cpu->start), weight = cpu->weight;

	if (is_net_rx)
		end_receiving(&cpu->receive, &row->waits, cpu->start, duration);
	cpu->start = 0;
	if (!weight)
		return;
	u32 series = 0;

	if (is_net_rx && !shards) {
		histogram_add(&row->durations, duration, weight, true);
	} else {
		series = shards ? series_of(NULL, 0, 0) : 0;
		record(number, series, duration, weight);
	}
	if (unlikely(is_slow(duration)))
		send_slow_softirq(ctx, weight, duration, series);
}
