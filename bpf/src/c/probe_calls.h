/* The calls in progress of the probes whose function can nest, sleep or change CPU. */
#pragma once

#include "probe_series.h"

struct task_struct___probe {
	u64 start_time;
	u64 self_exec_id;
	int exit_state;
} KERNEL_TYPE;

/* A call is known by its place on a stack, which no other call in progress has. */
struct call_key {
	u32 probe;
	/* The process, for a user function. */
	u32 process;
	/* The address; for Go, whose stacks move, the distance from the stack's top. */
	u64 frame;
	u64 goroutine;
};

struct call {
	u64 start;
	/* 0 for a call that is not timed. */
	u64 weight;
	/* The task that must live for the call to return, and its `incarnation`. */
	u64 owner;
	u64 owner_incarnation;
	u64 return_address;
	struct argument_values arguments;
};

/* User space replaces it by one table that all probes share. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct call_key);
	__type(value, struct call);
} shared_calls SEC(".maps");

const volatile u32 probe_id;
/* Where the kernel points the return address of a call that a kretprobe tracks; 0 if of no use. */
const volatile u64 return_trampoline;

/* The kernel is done setting up a call's kretprobe after this many nanoseconds. */
#define SETTLED_CALL 100000000ULL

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

struct sweep {
	u64 now;
	u64 max_age;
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

	if (key->probe == probe_id && (age >= (s64)sweep->max_age || is_abandoned(key, call, age)))
		sweep->removed += !bpf_map_delete_elem(&shared_calls, key);
	return 0;
}

/* Run from user space. Removes and counts the calls that will not be seen to return, or are old. */
SEC("raw_tp")
int sweep_calls(u64 *ctx)
{
	struct sweep sweep = { .now = bpf_ktime_get_ns(), .max_age = ctx[0] };

	bpf_for_each_map_elem(&shared_calls, sweep_call, &sweep, 0);
	return sweep.removed;
}
