/* User space reads the rings once a second. It is woken sooner for a stack whose names may be gone by then. */
#pragma once

#include "task.h"

#define MIXER 0x9e3779b97f4a7c15ULL
#define SEEN_CODE_BITS 16
#define SEEN_PROGRAM_BITS 10
/* A runtime has set itself up after this many samples, at any rate. */
#define SAMPLES_OF_A_START 256
/* A process this young may soon end, and take its container along. */
#define YOUNG_NS 3000000000ULL
/* Each kind of news wakes it this often in the long run, and may save up for two seconds. */
#define CODE_WAKEUP_NS 10000000ULL
#define YOUNG_WAKEUP_NS 300000000ULL
#define SAVED_UP_NS 2000000000ULL

struct task_struct___news {
	u64 start_time;
} KERNEL_TYPE;

/* What user space has been woken for. An entry that another replaces costs one more wake-up. */
struct seen {
	u64 next_for_code;
	u64 next_for_young;
	/* A tag, and in the low half the samples so far. */
	u32 programs[1 << SEEN_PROGRAM_BITS];
	u16 code[1 << SEEN_CODE_BITS];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(u32));
	__uint(value_size, sizeof(struct seen));
} shared_seen SEC(".maps");

static __always_inline struct seen *get_seen(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&shared_seen, &zero);
}

static __always_inline bool may_wake(u64 *next, u64 interval)
{
	u64 earliest = bpf_ktime_get_ns(), due = *next;

	if (due > earliest + SAVED_UP_NS)
		return false;
	*next = (due > earliest ? due : earliest) + interval;
	return true;
}

/* Whether the running process has not shown this function before. */
static __always_inline bool code_is_new(struct seen *seen, u64 identity)
{
	u64 hash = (identity + (bpf_get_current_pid_tgid() >> 32) * MIXER) * MIXER;
	u16 *tag = &seen->code[hash >> (64 - SEEN_CODE_BITS)];

	if (*tag == (u16)(hash >> 32))
		return false;
	*tag = hash >> 32;
	return true;
}

/* Whether this is the first, second, fourth and so on of an executable's first samples. */
static __always_inline bool program_is_new(struct seen *seen, u64 executable)
{
	u64 hash = executable * MIXER;
	u32 *entry = &seen->programs[hash >> (64 - SEEN_PROGRAM_BITS)], tag = hash >> 16 & 0xffff0000;
	u32 samples = (*entry & 0xffff0000) == tag ? (*entry & 0xffff) + 1 : 1;

	if (samples > SAMPLES_OF_A_START)
		return false;
	*entry = tag | samples;
	return !(samples & (samples - 1));
}

__noinline int wakes_for_young_process(void)
{
	struct task_struct___news *process = (void *)bpf_get_current_task_btf()->group_leader;
	struct seen *seen = bpf_ktime_get_ns() - process->start_time < YOUNG_NS ? get_seen() : NULL;

	return seen && may_wake(&seen->next_for_young, YOUNG_WAKEUP_NS);
}
