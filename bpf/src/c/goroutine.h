/* The goroutine that Go's runtime is working for, on the stack of its thread. See runtime/runtime2.go. */
#pragma once

#include "ring.h"

/* `m.curg` is one of these words, depending on the version. */
#define FIRST_CURRENT_WORD 21
#define CURRENT_WORDS 5

/* The start of a `g`. */
struct goroutine {
	u64 stack_low, stack_high, unused[4], thread;
	/* Where it goes on. Go 1.25 took away a field before the frame pointer; the one in between is 0. */
	u64 sp, pc, more_unused[3], frame_pointer, former_frame_pointer;
};

/* Reads the waiting goroutine, given the running one and a word of its stack. */
__noinline int read_waiting_goroutine(struct goroutine *found, u64 running, u64 sp)
{
	u64 first = 0, candidates[CURRENT_WORDS];

	if (!found || !may_be_user_pointer(running) || bpf_probe_read_user(found, sizeof(*found), (void *)running))
		return false;
	u64 thread = found->thread;

	if (sp < found->stack_low || sp >= found->stack_high || !may_be_user_pointer(thread))
		return false;
	/* A thread starts with the goroutine that stands for its own stack. */
	bpf_probe_read_user(&first, sizeof(first), (void *)thread);
	if (first != running ||
	    bpf_probe_read_user(candidates, sizeof(candidates), (void *)(thread + FIRST_CURRENT_WORD * sizeof(u64))))
		return false;
	for (int i = 0; i < CURRENT_WORDS; i++) {
		if (candidates[i] != running && may_be_user_pointer(candidates[i]) &&
		    !bpf_probe_read_user(found, sizeof(*found), (void *)candidates[i]) && found->thread == thread)
			return true;
	}
	return false;
}
