/* Splits a probe's histogram by CPU, name, cgroup, argument or result. */
#pragma once

#include "probe_values.h"
#include "task.h"

#define MAP_TYPE_QUEUE 22
/* The series of the calls that get none of their own. */
#define OVERFLOW_SERIES 0

/* What a probe is not split by stays 0. */
struct series_key {
	struct argument_values arguments;
	u64 cgroup;
	u64 cpu;
	u8 comm[COMM_BYTES];
};

const volatile bool by_cpu, by_comm, by_cgroup, by_arguments;
/* Which of the arguments is the result, and how many series are kept for those that are errors. */
const volatile u32 result_index, series_for_errors;

/* The series that user space has put in the queue, and those that have left it. */
u64 series_given, series_taken;

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct series_key);
	__type(value, u32);
} series SEC(".maps");

struct {
	__uint(type, MAP_TYPE_QUEUE);
	__uint(max_entries, 1);
	__type(value, u32);
} free_series SEC(".maps");

static __always_inline u32 new_series(struct series_key *key)
{
	u32 index = result_index;
	bool is_error = series_for_errors && index < MAX_ARGUMENTS && (u32)key->arguments.values[index].words[0] >= (u32)-MAX_ERRNO;
	u32 number, *taken;

	/* This also spares overflowing calls the lock of the empty queue. */
	if ((s64)(series_given - series_taken) <= (is_error ? 0 : series_for_errors) || bpf_map_pop_elem(&free_series, &number))
		return OVERFLOW_SERIES;
	if (!bpf_map_update_elem(&series, key, &number, BPF_NOEXIST)) {
		__sync_fetch_and_add(&series_taken, 1);
		return number;
	}
	/* Another CPU was first. */
	bpf_map_push_elem(&free_series, &number, BPF_ANY);
	taken = bpf_map_lookup_elem(&series, key);
	return taken ? *taken : OVERFLOW_SERIES;
}

/* Says who is running. Interrupt work has neither a name nor a cgroup. */
static __always_inline void describe_runner(struct series_key *key, bool in_task)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct settings *settings = get_settings();

	if (by_cpu)
		key->cpu = bpf_get_smp_processor_id();
	if (by_comm && in_task)
		bpf_core_read_str(key->comm, COMM_BYTES, &task->comm);
	if (by_cgroup && in_task && settings)
		key->cgroup = task_cgroup_id(settings, task);
}

static __always_inline u32 find_series(struct series_key *key)
{
	u32 *number = bpf_map_lookup_elem(&series, key);

	return number ? *number : new_series(key);
}
