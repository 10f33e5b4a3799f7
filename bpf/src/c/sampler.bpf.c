/* Takes a stack at each tick of a CPU's clock. */
#define IS_SAMPLER
#include "stack.h"

struct bpf_perf_event_data {
	struct pt_regs regs;
	u64 sample_period;
};

const volatile u32 source;

/* Ticks seen on each CPU. User space compares them with the time that has passed. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} ticks SEC(".maps");

SEC("perf_event")
int sample(struct bpf_perf_event_data *ctx)
{
	struct settings *settings = get_settings();
	u32 zero = 0;
	u64 *seen = bpf_map_lookup_elem(&ticks, &zero);

	if (!settings || !seen)
		return 0;
	*seen += 1;
	if (!current_is_target(settings))
		return 0;

	bool in_user = regs_in_user_mode(&ctx->regs);
	struct stack_cause cause = { .source = source, .weight = 1 };
	struct user_span span = {};

	if (!in_user)
		cause.context = context_beneath(settings, 1);
	if (cause.context == CONTEXT_TASK) {
		/* An idle CPU. Without the preempt count, user space tells by the frames. */
		if (!bpf_get_current_task_btf()->pid && settings->preempt_count_from_rq)
			return 0;
		/*
		 * Before kernel commit d319f344561d, a user read took vmap_area_lock, which the
		 * interrupted kernel code may hold. Interrupted user code holds no lock.
		 */
		if (in_user || !settings->careful_user_reads)
			prepare_user_stack(&span);
		else if (bpf_get_current_task_btf()->mm)
			span.flags = STACK_HAS_USER;
	}
	span.flags |= STACK_INTERRUPTED;
	send_span(ctx, &cause, &span, !in_user);
	return 0;
}
