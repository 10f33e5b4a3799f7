/* Counts and times calls, whichever way a probe's programs are entered. */
#pragma once

#include "histogram.h"
#include "net_rx.h"
#include "probe_calls.h"
#include "stack.h"

#define NO_VECTOR 0xffffffffU
/* Each second this many slow calls keep their stack; then the odds halve with every few more. */
#define SLOW_STACKS 16
#define SLOW_STACKS_A_HALVING 2

/* What a uprobe's instruction does; its cookie holds these, and a jump's condition above them. */
enum site_role {
	SITE_ENTERS = 1,
	SITE_LEAVES = 2,
	/* It jumps to the entry, which then starts no new call. */
	SITE_LOOPS = 4,
	/* It lies in a function that is reached by a tail call, and that others call too. */
	SITE_FOREIGN = 8,
	SITE_GO = 16,
	SITE_CONDITIONAL = 32,
};
#define CONDITION_SHIFT 8
/* In a call's weight: the entry is about to run again. */
#define LOOPING (1ULL << 63)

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
	/* Uprobes met, at entries or exits. */
	u64 traps;
	/* Calls put in the table, taken out at their return, found there stale, and left out. */
	u64 entered;
	u64 returned;
	u64 stale;
	u64 table_full;
	/* Entries inside another probe's program. */
	u64 nested;
	u64 padding[11];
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
const volatile bool in_user_code, through_kprobe;
/* A power of two; 0 if the probe is not split. */
const volatile u32 shards;
const volatile u64 slow_nanoseconds;
const volatile u32 slow_source;

/* Set once a file has a SITE_LOOPS. Untimed calls must then be known too, to tell loops from calls. */
u64 entry_is_jumped_to;
/* CPUs race on these, which costs at most a few stacks too many. */
u64 slow_second, slow_sent;

/* These put the types in the skeleton. */
enum site_role site_role_type;
struct net_rx_row *net_rx_row_type;

/* The kernel never runs a program twice at once on a CPU, except one on a uprobe. */
#define OWN_CPU (!in_user_code)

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

static __always_inline u32 series_of(const struct argument_values *values)
{
	if (!shards)
		return 0;
	return find_series(values, (by_comm || by_cgroup) && current_context() == CONTEXT_TASK);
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

static __always_inline u64 read_user_word(u64 address)
{
	u64 word;

	bpf_probe_read_user(&word, sizeof(word), (void *)address);
	return word;
}

/*
 * `origin` is the address of the program's context in the kernel, and the return address in user
 * code. This and `end_call` are global, so that the verifier walks them once, and reaches the
 * costly `send_stack` by one path.
 */
__noinline int begin_call(const struct call_key *place, u64 origin)
{
	struct cpu_state *cpu = this_cpu();

	if (!cpu || !place)
		return 0;
	/* Before Linux 6.2, a map's key cannot lie in a global function's argument. */
	struct call_key key = *place;
	struct call *earlier = bpf_map_lookup_elem(&shared_calls, &key);

	if (earlier && (earlier->weight & LOOPING)) {
		earlier->weight &= ~LOOPING;
		return 0;
	}
	/* A call that had this place on the stack is over, and its return was not seen. */
	if (earlier && !bpf_map_delete_elem(&shared_calls, &key))
		add_to(&cpu->stale, 1, OWN_CPU);
	if (!is_wanted()) {
		add_to(&cpu->passed, 1, OWN_CPU);
		return 0;
	}
	u64 number = cpu->calls;

	add_to(&cpu->calls, 1, OWN_CPU);
	u64 weight = take_turn(&cpu->timing, number);

	if (!weight && !entry_is_jumped_to)
		return 0;
	struct task_struct *task = bpf_get_current_task_btf();
	/* A goroutine outlives the thread that it starts on. */
	struct call call = { .weight = weight, .owner = (u64)(key.goroutine ? task->group_leader : task) };

	call.owner_incarnation = incarnation(call.owner);
	if (in_user_code)
		call.return_address = origin;
	read_arguments(origin, &call.arguments);
	call.start = bpf_ktime_get_ns();
	if (bpf_map_update_elem(&shared_calls, &key, &call, BPF_NOEXIST))
		add_to(&cpu->table_full, 1, OWN_CPU);
	else
		add_to(&cpu->entered, 1, OWN_CPU);
	return 0;
}

/* Returns whether the call keeps its stack. `site` and `returns_to` are those of a uprobe, or 0. */
__noinline int end_call(const struct call_key *place, u64 site, u64 returns_to, struct stack_cause *cause)
{
	if (!place || !cause)
		return false;
	struct call_key key = *place;
	struct call *call = bpf_map_lookup_elem(&shared_calls, &key);

	if (!call)
		return false;
	if (in_user_code && (site & SITE_FOREIGN) && returns_to != call->return_address)
		return false;
	if (in_user_code && (site & SITE_LOOPS)) {
		call->weight |= LOOPING;
		return false;
	}
	u64 duration = time_since(call->start), weight = call->weight & ~LOOPING;
	u32 number = bpf_get_smp_processor_id(), series = series_of(&call->arguments);
	struct cpu_state *cpu = bpf_map_lookup_elem(&cpus, &number);

	/* Whoever removes a call accounts for it. */
	if (!cpu || bpf_map_delete_elem(&shared_calls, &key))
		return false;
	add_to(&cpu->returned, 1, OWN_CPU);
	if (!weight)
		return false;
	record(number, series, duration, weight);
	cause->weight = weight;
	cause->duration = duration;
	cause->detail[0] = series;
	return is_slow(duration) && keeps_stack(cause);
}

/* The targets may have changed while a call was in progress. Global, like `end_call`. */
__noinline int is_still_wanted(void)
{
	return is_wanted();
}

static __noinline void leave_call(void *ctx, struct call_key *key, u64 site, u64 returns_to)
{
	struct stack_cause cause = {};

	if (end_call(key, site, returns_to, &cause) && slow_nanoseconds && is_still_wanted())
		send_stack(ctx, &cause, !in_user_code);
}
