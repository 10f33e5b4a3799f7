/* What a probe on the NET_RX softirq can measure beside its calls: the wait, and the busy time. */
#pragma once

#include "histogram.h"
#include "napi_thread.h"
#include "task_clock.h"

#define NET_RX_SOFTIRQ 3

struct rq___net_rx {
	u64 prev_irq_time;
} KERNEL_TYPE;

struct receive_state {
	/* When NET_RX became pending; 0 while it is not. */
	u64 raised;
	/* Of the run in progress: `raised` as it began, and for how many runs it stands. */
	u64 answers;
	u64 weight;
	u64 busy_nanoseconds;
	/* Set by user space while it adds the CPU time of the NAPI threads to the busy time. */
	u64 threads_are_counted;
	/* On PREEMPT_RT, the task that runs the softirq, and its `time_off_cpu` as the run began. */
	u64 runner;
	u64 off_cpu;
};

/* Called before the clock is read, so that an interrupt's raise in between makes no negative wait. */
static __always_inline void begin_receiving(struct receive_state *state, u64 weight)
{
	state->answers = *(volatile u64 *)&state->raised;
	state->raised = 0;
	state->weight = weight;
	if (softirqs_are_preemptible() && weight) {
		state->runner = bpf_get_current_pid_tgid();
		state->off_cpu = time_off_cpu();
	}
}

/* The part of a run's `duration` that kept this CPU busy, and that no NAPI thread's CPU time holds. */
static __always_inline u64 busy_part(const struct receive_state *state, u64 duration)
{
	/* With CONFIG_IRQ_TIME_ACCOUNTING, a task's CPU time leaves softirqs out. */
	if (unlikely(state->threads_are_counted) && !bpf_core_field_exists(struct rq___net_rx, prev_irq_time) &&
	    is_napi_thread(bpf_get_current_task_btf()))
		return 0;
	if (!softirqs_are_preemptible())
		return duration;
	/* Without CONFIG_PREEMPT_RT_NEEDS_BH_LOCK, another task may have begun a run inside this one. */
	if (state->runner != bpf_get_current_pid_tgid())
		return 0;
	u64 off_cpu = time_off_cpu() - state->off_cpu;

	return off_cpu < duration ? duration - off_cpu : 0;
}

static __always_inline void end_receiving(struct receive_state *state, struct histogram *waits, u64 start,
					  u64 duration)
{
	u64 weight = state->weight, raised = state->answers;

	if (!weight)
		return;
	state->busy_nanoseconds += busy_part(state, duration) * weight;
	if (raised && (s64)(start - raised) >= 0)
		histogram_add(waits, start - raised, weight, true);
}
