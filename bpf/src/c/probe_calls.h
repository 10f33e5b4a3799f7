/* The calls in progress of the probes whose function can nest, sleep or change CPU; and the spans. */
#pragma once

#include "probe_timing.h"

struct task_struct___probe {
	u64 start_time;
	u64 self_exec_id;
	int exit_state;
} KERNEL_TYPE;

/* What happens at a site. Its cookie holds these, a jump's condition, and the index of its reading. */
enum site_role {
	SITE_ENTERS = 1,
	SITE_LEAVES = 2,
	/* It jumps to the entry, which then starts no new call. */
	SITE_LOOPS = 4,
	/* It lies in a function that is reached by a tail call, and that others call too. */
	SITE_FOREIGN = 8,
	SITE_GO = 16,
	SITE_CONDITIONAL = 32,
	/* It leaves by a jump to code without uprobes, and the call goes on until that returns. */
	SITE_JUMPS = 64,
	/* It follows a call, in the caller. */
	SITE_RETURNED = 128,
	/* A point by itself: a span that ends as it begins. */
	SITE_INSTANT = 4096,
};
#define CONDITION_SHIFT 8
#define READING_SHIFT 32
/* In a call's weight: the entry is about to run again. */
#define LOOPING (1ULL << 63)

/* A call is known by its place on a stack, which no other call in progress has; a span by its thread or its key. */
struct call_key {
	u32 probe;
	/* The process, for a user function, and for a key whose two points lie in user code. */
	u32 process;
	/* The address; for Go, whose stacks move, the distance from the stack's top. */
	u64 frame;
	u64 goroutine;
	u64 joined;
};

struct call {
	u64 start;
	/* 0 for a call that is not timed. */
	u64 weight;
	/* The task that must live for the call to return, and its `incarnation`. */
	u64 owner;
	u64 owner_incarnation;
	u64 return_address;
	/* When it met a SITE_JUMPS, or 0; and its series, should that be the last that is seen of it. */
	u64 jumped;
	u64 series_at_jump;
	struct series_key series;
};

/* Where the calls of one process return to, once they have jumped. */
struct return_place {
	u64 address;
	u64 incarnation;
	u32 pid;
	u32 process;
};

/* User space replaces it by one table that all probes share. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct call_key);
	__type(value, struct call);
} shared_calls SEC(".maps");

/* Since when the place has had a uprobe. It is 0 until user space has looked, which may also write NEVER_PROBED. */
#define NEVER_PROBED (~0ULL)
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 1);
	__type(key, struct return_place);
	__type(value, u64);
} return_places SEC(".maps");

const volatile u32 probe_id;
/* Where the kernel points the return address of a call that a kretprobe tracks; 0 if of no use. */
const volatile u64 return_trampoline;
const volatile bool is_joined_by_key;

/* Set once a file has a SITE_LOOPS. Untimed calls must then be known too, to tell loops from calls. */
u64 entry_is_jumped_to;
u64 return_places_added;

/* This puts the type in the skeleton. */
enum site_role site_role_type;

/* The kernel is done setting up a call's kretprobe after this many nanoseconds. */
#define SETTLED_CALL 100000000ULL
/* A call that jumped before its return had a uprobe is taken to have returned unseen after this many. */
#define UNSEEN_RETURN 10000000000ULL

/*
 * Changes when a task exits or execs, and when its memory goes to another. `task` may have been
 * freed, which these reads survive.
 */
static __always_inline u64 incarnation(u64 task)
{
	struct task_struct___probe *fields = (void *)task;

	return BPF_CORE_READ(fields, start_time) + BPF_CORE_READ(fields, self_exec_id) +
	       BPF_CORE_READ(fields, exit_state);
}

enum verdict { UNPROBED, PROBED, UNDECIDED };

/* Whether the return of a call had a uprobe `by` some time. With `adds`, user space is told of a new place. */
__noinline int return_verdict(u64 owner, u64 address, u64 by, u32 adds)
{
	struct task_struct *task = (void *)owner, *leader = BPF_CORE_READ(task, group_leader);
	struct settings *settings = get_settings();
	struct return_place place = { address, incarnation((u64)leader), .process = BPF_CORE_READ(task, tgid) };
	u64 unknown = 0;

	if (!settings)
		return UNPROBED;
	place.pid = settings->pid_namespace ? visible_tid(settings->pid_namespace, leader) : place.process;
	u64 *since = bpf_map_lookup_elem(&return_places, &place);

	if (!since && adds && !bpf_map_update_elem(&return_places, &place, &unknown, BPF_NOEXIST))
		__sync_fetch_and_add(&return_places_added, 1);
	return !since || !*since ? UNDECIDED : *since <= by ? PROBED : UNPROBED;
}

/* Removes a call whose return will not be seen. One that has jumped is timed up to there; true for any other. */
static __always_inline bool give_up(const struct call_key *key, const struct call *call)
{
	u64 jumped = in_user_code ? call->jumped : 0, duration = jumped - call->start, weight = call->weight & ~LOOPING;
	u32 series = call->series_at_jump;
	struct cpu_state *cpu = this_cpu();

	/* Whoever removes a call accounts for it. */
	if (bpf_map_delete_elem(&shared_calls, key) || !cpu)
		return false;
	if (!jumped)
		return true;
	add_to(&cpu->returned, 1, OWN_CPU);
	add_to(&cpu->partial, weight, OWN_CPU);
	record(bpf_get_smp_processor_id(), series, (s64)duration < 0 ? 0 : duration, weight);
	return false;
}

#define NOT_KEPT (-1LL)

/*
 * Counts a call, and returns its weight in the table. This, `keep_call` and `end_call` are global, so
 * that the verifier walks them once, and reaches the costly `send_stack` by one path.
 */
__noinline s64 admit_call(const struct call_key *place)
{
	struct cpu_state *cpu = this_cpu();

	if (!cpu || !place)
		return NOT_KEPT;
	/* Before Linux 6.2, a map's key cannot lie in a global function's argument. */
	struct call_key key = *place;
	struct call *earlier = bpf_map_lookup_elem(&shared_calls, &key);

	if (earlier && (earlier->weight & LOOPING)) {
		earlier->weight &= ~LOOPING;
		return NOT_KEPT;
	}
	/* A call that had this place on the stack is over, and its return was not seen. */
	if (earlier && give_up(&key, earlier))
		add_to(&cpu->stale, 1, OWN_CPU);
	if (!is_wanted()) {
		add_to(&cpu->passed, 1, OWN_CPU);
		return NOT_KEPT;
	}
	u64 number = cpu->calls;

	add_to(&cpu->calls, 1, OWN_CPU);
	u64 weight = take_turn(&cpu->timing, number);

	return weight || entry_is_jumped_to ? weight : NOT_KEPT;
}

/* `context` is the program's, as a number. With `admit_call` in the same frame, Linux 6.1 runs out of stack. */
__noinline int keep_call(const struct call_key *place, u64 site, u64 context, u64 return_address, u64 weight)
{
	struct cpu_state *cpu = this_cpu();

	if (!cpu || !place)
		return 0;
	struct call_key key = *place;
	struct task_struct *task = bpf_get_current_task_btf();
	struct call call = { .weight = weight, .return_address = return_address };

	/* A goroutine outlives the thread that it starts on, and a key may outlive its process. */
	if (!is_joined_by_key || key.process)
		call.owner = (u64)(key.goroutine || is_joined_by_key ? task->group_leader : task);
	call.owner_incarnation = incarnation(call.owner);
	if (by_arguments)
		read_arguments(&call.series.arguments, site >> READING_SHIFT, MOMENT_START, context);
	/* A span may end anywhere, so it is the starter's. */
	if (is_span)
		describe_runner(&call.series, is_in_named_task());
	call.start = bpf_ktime_get_ns();
	if (bpf_map_update_elem(&shared_calls, &key, &call, BPF_NOEXIST))
		add_to(&cpu->table_full, 1, OWN_CPU);
	else
		add_to(&cpu->entered, 1, OWN_CPU);
	return 0;
}

static __always_inline void begin_call(const struct call_key *key, u64 site, u64 context, u64 return_address)
{
	s64 weight = admit_call(key);

	if (weight != NOT_KEPT)
		keep_call(key, site, context, return_address, weight);
}

/* Returns whether the call keeps its stack. `returns_to` is that of a uprobe, or 0. */
__noinline int end_call(const struct call_key *place, u64 site, u64 context, u64 returns_to, struct stack_cause *cause)
{
	if (!place || !cause)
		return false;
	struct call_key key = *place;
	struct call *call = bpf_map_lookup_elem(&shared_calls, &key);

	if (!call)
		return false;
	if (in_user_code && (site & (SITE_FOREIGN | SITE_RETURNED)) && returns_to != call->return_address)
		return false;
	if (in_user_code && (site & SITE_LOOPS)) {
		call->weight |= LOOPING;
		return false;
	}
	u64 duration = site & SITE_INSTANT ? 0 : time_since(call->start), weight = call->weight & ~LOOPING;
	bool jumps = in_user_code && (site & SITE_JUMPS);
	u32 series = shards && weight ? series_of(&call->series, site >> READING_SHIFT, jumps ? 0 : context) : 0;

	if (jumps && weight && return_verdict(call->owner, call->return_address, NEVER_PROBED - 1, true) != UNPROBED) {
		call->series_at_jump = series;
		call->jumped = call->start + duration;
		return false;
	}
	u32 number = bpf_get_smp_processor_id();
	struct cpu_state *cpu = bpf_map_lookup_elem(&cpus, &number);

	if (!cpu || bpf_map_delete_elem(&shared_calls, &key))
		return false;
	add_to(&cpu->returned, 1, OWN_CPU);
	if (!weight)
		return false;
	if (jumps)
		add_to(&cpu->partial, weight, OWN_CPU);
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

static __always_inline void leave_call(void *ctx, struct call_key *key, u64 site, u64 returns_to, bool with_kernel)
{
	struct stack_cause cause = {};

	if (end_call(key, site, by_arguments ? address_of(ctx) : 0, returns_to, &cause) && slow_nanoseconds &&
	    is_still_wanted())
		send_stack(ctx, &cause, with_kernel);
}

struct sweep {
	u64 now;
	u64 max_age;
	/* Whether no later sweep will come. */
	u64 is_last;
	u64 removed;
};

static __always_inline bool is_abandoned(const struct call_key *key, const struct call *call, s64 age)
{
	if (incarnation(call->owner) != call->owner_incarnation)
		return true;
	if (!return_trampoline || age < (s64)SETTLED_CALL)
		return false;
	/* A kretprobe tracks few calls at once, and leaves the return address of the rest alone. */
	return kernel_return_address(key->frame) != return_trampoline;
}

static long sweep_call(void *map, struct call_key *key, struct call *call, struct sweep *sweep)
{
	s64 age = sweep->now - call->start;

	if (key->probe != probe_id)
		return 0;
	bool is_old = age >= (s64)sweep->max_age;

	if (is_abandoned(key, call, age)) {
		sweep->removed += give_up(key, call);
	} else if (in_user_code && call->jumped && (is_old || sweep->is_last || age >= (s64)UNSEEN_RETURN) &&
		   return_verdict(call->owner, call->return_address, call->jumped, false) != PROBED) {
		give_up(key, call);
	} else if (is_old) {
		sweep->removed += !bpf_map_delete_elem(&shared_calls, key);
	}
	return 0;
}

/* Run from user space. Removes and counts the calls that will not be seen to return, or are old. */
SEC("raw_tp")
int sweep_calls(u64 *ctx)
{
	struct sweep sweep = { .now = bpf_ktime_get_ns(), .max_age = ctx[0], .is_last = ctx[1] };

	bpf_for_each_map_elem(&shared_calls, sweep_call, &sweep, 0);
	return sweep.removed;
}
