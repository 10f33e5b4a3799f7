/* Times spans: from one point to another, joined by the thread or by a key. */
#pragma once

#include "probe_calls.h"

/* Whether a key means something only within its process. */
const volatile bool key_is_of_process;

static __always_inline u64 digest(const struct value *value)
{
	return value->words[0] + (value->words[1] + value->words[2] * 0x9e3779b97f4a7c15ULL) * 0xc2b2ae3d27d4eb4fULL;
}

__noinline int read_join(struct call_key *key, u64 site, u64 context)
{
	struct argument_values join = {};

	if (!key)
		return 0;
	read_arguments(&join, site >> READING_SHIFT, MOMENT_JOIN, context);
	key->process = key_is_of_process ? bpf_get_current_pid_tgid() >> 32 : 0;
	key->frame = digest(&join.values[0]);
	key->goroutine = digest(&join.values[1]);
	key->joined = digest(&join.values[2]);
	return 0;
}

/* A point that is both ends the span before, and begins the next. `goroutine` is 0 outside Go. */
static __always_inline void meet_point(void *ctx, u64 site, u64 goroutine, bool with_kernel)
{
	struct call_key key = { .probe = probe_id };
	struct cpu_state *cpu = this_cpu();
	u64 context = address_of(ctx);

	if (cpu)
		add_to(&cpu->traps, 1, OWN_CPU);
	if (is_joined_by_key) {
		read_join(&key, site, context);
	} else if (goroutine) {
		key.process = bpf_get_current_pid_tgid() >> 32;
		key.goroutine = goroutine;
	} else {
		key.frame = bpf_get_current_task();
	}
	if (site & SITE_INSTANT)
		begin_call(&key, site, context, 0);
	if (site & (SITE_LEAVES | SITE_INSTANT))
		leave_call(ctx, &key, site, 0, with_kernel);
	if (site & SITE_ENTERS)
		begin_call(&key, site, context, 0);
}
