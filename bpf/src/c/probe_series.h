/* Splits a probe's histogram by CPU, name, cgroup or argument. */
#pragma once

#include "task.h"

#define MAX_ARGUMENTS 3
#define MAX_POINTERS 6
#define MAP_TYPE_QUEUE 22
/* The series of the calls that get none of their own. */
#define OVERFLOW_SERIES 0

/* The way from a program's context to a value. */
struct argument {
	/* An offset into the context, then one to add after following each pointer. */
	u32 offsets[MAX_POINTERS + 1];
	u32 pointers;
	/* The bytes of a number; 0 for text. */
	u32 bytes;
	/* The shifts that cut a bit field out of the number. */
	u32 left_shift;
	u32 right_shift;
};

struct argument_values {
	u64 values[MAX_ARGUMENTS][3];
	/* A bit for each value that lay behind a bad pointer. */
	u64 unreadable;
};

/* What a probe is not split by stays 0. */
struct series_key {
	struct argument_values arguments;
	u64 cgroup;
	u64 cpu;
	u8 comm[COMM_BYTES];
};

const volatile bool by_cpu, by_comm, by_cgroup;
const volatile u32 argument_count;
const volatile struct argument arguments[MAX_ARGUMENTS];

/* Spares overflowing calls the lock of the empty queue. User space clears it with each refill. */
u64 series_exhausted;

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

static __always_inline long read_argument(u64 context, const volatile struct argument *path, u64 value[3])
{
	u64 address = context + path->offsets[0];

	for (u32 i = 0; i < MAX_POINTERS && i < path->pointers; i++) {
		if (bpf_probe_read_kernel(&address, sizeof(address), (void *)address))
			return -1;
		address += path->offsets[i + 1];
	}
	if (!path->bytes)
		return bpf_probe_read_kernel_str(value, 3 * sizeof(u64), (void *)address);
	long failed = bpf_probe_read_kernel(value, ((path->bytes - 1) & 7) + 1, (void *)address);

	value[0] = value[0] << (path->left_shift & 63) >> (path->right_shift & 63);
	return failed;
}

static __always_inline void read_arguments(u64 context, struct argument_values *out)
{
	for (u32 i = 0; i < MAX_ARGUMENTS && i < argument_count; i++) {
		if (read_argument(context, &arguments[i], out->values[i]) < 0) {
			__builtin_memset(out->values[i], 0, sizeof(out->values[i]));
			out->unreadable |= 1 << i;
		}
	}
}

static __always_inline u32 new_series(struct series_key *key)
{
	u32 number, *taken;

	if (series_exhausted)
		return OVERFLOW_SERIES;
	if (bpf_map_pop_elem(&free_series, &number)) {
		series_exhausted = true;
		return OVERFLOW_SERIES;
	}
	if (!bpf_map_update_elem(&series, key, &number, BPF_NOEXIST))
		return number;
	/* Another CPU was first. */
	bpf_map_push_elem(&free_series, &number, BPF_ANY);
	taken = bpf_map_lookup_elem(&series, key);
	return taken ? *taken : OVERFLOW_SERIES;
}

/* The series of a call that ends now. Interrupt work has neither a name nor a cgroup. */
static __noinline u32 find_series(const struct argument_values *values, bool in_task)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct settings *settings = get_settings();
	struct series_key key = {};

	if (values)
		key.arguments = *values;
	if (by_cpu)
		key.cpu = bpf_get_smp_processor_id();
	if (by_comm && in_task)
		bpf_core_read_str(key.comm, COMM_BYTES, &task->comm);
	if (by_cgroup && in_task && settings)
		key.cgroup = task_cgroup_id(settings, task);
	u32 *number = bpf_map_lookup_elem(&series, &key);

	return number ? *number : new_series(&key);
}
