/*
 * Keeps a kernel probe from running inside another. The kernel guards each program only against
 * itself, so probes on functions that the programs call could nest until the stack overflows.
 */
#pragma once

#include "base.h"

/* An address on the stack of the probe that is running on this CPU; 0 if none is. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} shared_running SEC(".maps");

/*
 * Returns the mark, to be cleared at the end; NULL if a probe is running further up this stack.
 * Interrupts have stacks of their own, and a stack is aligned to its size.
 */
static __always_inline u64 *mark_running(void *ctx)
{
	u32 zero = 0;
	u64 *running = bpf_map_lookup_elem(&shared_running, &zero), here = (u64)ctx;

	if (!running || (here < *running && here >= (*running & -KERNEL_STACK_BYTES)))
		return NULL;
	*running = here;
	return running;
}
