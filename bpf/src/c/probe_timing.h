/* Counts calls and their times, whichever way a probe's programs are entered. */
#pragma once

#include "histogram.h"
#include "net_rx.h"
#include "probe_series.h"
#include "stack.h"

#define NO_VECTOR 0xffffffffU
/* Each second this many slow calls keep their stack; then the odds halve with every few more. */
#define SLOW_STACKS 16
#define SLOW_STACKS_A_HALVING 2

/* Which calls are timed: the number of the next, and of how many calls one is; 0 for none. */
struct turns {
	u64 next;
	u64 period;
};

/* A softirq touches only the first two cache lines. */
struct cpu_state {
	u64 calls;
	struct turns timing;
	/* Of the softirq in progress: its start, if it is timed, and its weight in the histogram. */
	u64 start;
	u64 weight;
	/* The wait and the busy time have turns of their own, since a probe's `sample` is not theirs. */
	struct turns receiving;
	/* Entries that a filter turned away, or of other softirqs. */
	u64 passed;
	struct receive_state receive;
	/* Uprobes met, at entries or exits; and the points of a span. */
	u64 traps;
	/* Calls put in the table, taken out at their return, found there stale, and left out. */
	u64 entered;
	u64 returned;
	u64 stale;
	u64 table_full;
	/* Entries inside another probe's program. */
	u64 nested;
	/* Calls in the histogram that are timed only up to a jump. */
	u64 partial;
	u64 padding[10];
};

/* On the tracepoints of NET_RX, which run for every packet, one look-up finds all that a CPU writes. */
struct net_rx_row {
	struct cpu_state state;
	/* In place of `histograms`, unless the probe is split. */
	struct histogram durations;
	struct histogram waits;
};

/* For each CPU a struct cpu_state, which user space makes the start of a struct net_rx_row if need be. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(u32));
	__uint(value_size, sizeof(struct cpu_state));
} cpus SEC(".maps");

/* One for each CPU; or, if the probe is split, `shards` for each series. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct histogram);
} histograms SEC(".maps");

/* The softirq whose handler the function is. */
const volatile u32 vector = NO_VECTOR;
const volatile bool in_user_code, through_kprobe, is_span;
/* A power of two; 0 if the probe is not split. */
const volatile u32 shards;
const volatile u64 slow_nanoseconds;
const volatile u32 slow_source;

/* CPUs race on these, which costs at most a few stacks too many. */
u64 slow_second, slow_sent;

/* These put the types in the skeleton. */
enum argument_trait argument_trait_type;
struct net_rx_row *net_rx_row_type;

/* The kernel never runs a program twice at once on a CPU, except one on a uprobe. A span has two. */
#define OWN_CPU (!in_user_code && !is_span)

static __always_inline enum context current_context(void)
{
	if (in_user_code)
		return CONTEXT_TASK;
	if (vector != NO_VECTOR)
		return CONTEXT_SOFTIRQ;
	struct settings *settings = get_settings();

	if (!settings)
		return CONTEXT_TASK;
	/* A kprobe that is entered by a breakpoint counts as an NMI, and as a hard interrupt. */
	u32 own_irqs = through_kprobe && ((preempt_count(settings) >> (settings->hardirq_shift + 4)) & 0xf);

	return context_beneath(settings, own_irqs);
}

/* For how many calls the time of the one with this number will stand: 0 if it is not to be timed. */
static __always_inline u64 take_turn(struct turns *turns, u64 number)
{
	if (number < turns->next)
		return 0;
	u64 period = turns->period;

	/* One at random from each run of `period` calls: no rhythm is favoured, and the count is close. */
	if (unlikely(period > 1))
		turns->next = number - number % period + period + bpf_get_prandom_u32() % period;
	return period;
}

/* Decides whether a slow call keeps its stack, and if so completes its cause. */
__noinline int keeps_stack(struct stack_cause *cause)
{
	u64 second = bpf_ktime_get_ns() >> 30;

	if (!cause)
		return false;
	if (second != slow_second) {
		slow_second = second;
		slow_sent = 0;
	}
	u64 sent = slow_sent;
	u64 halvings = sent < SLOW_STACKS ? 0 : ((sent - SLOW_STACKS) / SLOW_STACKS_A_HALVING + 1) & 31;

	if (bpf_get_prandom_u32() & ((1ULL << halvings) - 1))
		return false;
	slow_sent = sent + 1;
	cause->source = slow_source;
	cause->context = current_context();
	cause->weight <<= halvings;
	return true;
}

static __always_inline bool is_in_named_task(void)
{
	return (by_comm || by_cgroup) && current_context() == CONTEXT_TASK;
}

/* The series of a call that ends now. `begun` has what was known as it began, and `context` the rest. */
__noinline int series_of(const struct series_key *begun, u32 reading, u64 context)
{
	struct series_key key = {};

	if (begun)
		key = *begun;
	if (by_arguments && context)
		read_arguments(&key.arguments, reading, MOMENT_END, context);
	if (!is_span)
		describe_runner(&key, is_in_named_task());
	return find_series(&key);
}

/* The clock that programs read may step back a little as the kernel adjusts it. */
static __always_inline u64 time_since(u64 start)
{
	s64 duration = bpf_ktime_get_ns() - start;

	return unlikely(duration < 0) ? 0 : duration;
}

static __always_inline void record(u32 cpu, u32 series, u64 duration, u64 weight)
{
	u32 row = shards ? series * shards + (cpu & (shards - 1)) : cpu;
	struct histogram *histogram = bpf_map_lookup_elem(&histograms, &row);

	if (histogram)
		histogram_add(histogram, duration, weight, OWN_CPU && !shards);
}

static __always_inline bool is_slow(u64 duration)
{
	return slow_nanoseconds && duration > slow_nanoseconds;
}

static __always_inline struct cpu_state *this_cpu(void)
{
	u32 number = bpf_get_smp_processor_id();

	return bpf_map_lookup_elem(&cpus, &number);
}

/* A reload can set or lift the target filters at any time. Without one, this is a single load. */
static __always_inline bool is_wanted(void)
{
	struct settings *settings = get_settings();

	return settings && (current_is_target(settings) || current_context() != CONTEXT_TASK);
}
