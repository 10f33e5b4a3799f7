/* Counts the tracepoints of one `events` entry: filters each, splits the count, and takes stacks. */
#include "events_filter.h"
#include "stack.h"

#define MAX_SYSCALLS 512
#define SECOND 1000000000ULL
/* This many events of each second all give a stack; after them the chance falls as 1/n. */
#define EXACT_STACKS 16
/* The same while the ring, which slow calls and drops need too, is more than half full. */
#define EXACT_STACKS_WHEN_CROWDED 2

const volatile bool filter_fields;
const volatile bool note_time;
const volatile u32 key_count;
/* 0 if no stacks are taken. */
const volatile u32 stack_source;
/* By system call, at entry and at exit: the event's index plus one, or 0. */
const volatile u16 syscall_events[2][MAX_SYSCALLS];

struct activity {
	u64 calls;
	u64 last_match;
	u64 second_start;
	u64 matches_this_second;
};

struct split_key {
	u64 event;
	char parts[MAX_KEYS][KEY_BYTES];
};

/* The layout of the kernel's own records of syscalls:*; at exit, the first value is the result. */
struct syscall_record {
	u64 common;
	s64 number;
	u64 values[6];
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct activity);
} activity SEC(".maps");

/* By event: its count; or, if counts are split, what found no room in `split_counts`. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} counts SEC(".maps");

/* The key is as much of a struct split_key as is in use. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_HASH);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(struct split_key));
	__uint(value_size, sizeof(u64));
} split_counts SEC(".maps");

struct key_part {
	char bytes[KEY_BYTES];
};

__noinline int read_key_part(struct key_part *part, const struct field *field, u64 record)
{
	struct settings *settings = get_settings();
	struct text text = {};

	if (!part || !field || !settings)
		return 0;
	/* Interrupt work is not billed to the task that it interrupted. */
	if ((field->kind == FIELD_COMM || field->kind == FIELD_CGROUP) &&
	    context_beneath(settings, 0) != CONTEXT_TASK) {
		/* No name reaches this byte, which tells it from an empty one. */
		part->bytes[KEY_BYTES - 1] = field->kind == FIELD_COMM;
		return 0;
	}
	if (field->kind == FIELD_CGROUP) {
		*(u64 *)part = task_cgroup_id(settings, bpf_get_current_task_btf());
	} else if (field->kind == FIELD_BYTES) {
		u64 bytes = field->size;

		barrier_var(bytes);
		bpf_probe_read_kernel(part->bytes, bytes < KEY_BYTES ? bytes : KEY_BYTES, (void *)(record + field->offset));
	} else if (locate_text(&text, field, record)) {
		u64 bytes = text.limit + 1;

		barrier_var(bytes);
		read_text(part->bytes, bytes < KEY_BYTES ? bytes : KEY_BYTES, &text);
	} else {
		*(u64 *)part = read_number(field, record);
	}
	return 0;
}

__noinline int count_split(u32 event, u64 record)
{
	struct rule *rule = bpf_map_lookup_elem(&rules, &event);
	struct split_key key = { event };
	u64 zero = 0;

	if (!rule)
		return false;
	for (u32 index = 0; index < MAX_KEYS && index < key_count; index++)
		read_key_part((struct key_part *)key.parts[index], &rule->keys[index], record);
	u64 *count = bpf_map_lookup_elem(&split_counts, &key);

	if (!count) {
		bpf_map_update_elem(&split_counts, &key, &zero, BPF_NOEXIST);
		count = bpf_map_lookup_elem(&split_counts, &key);
		if (!count)
			return false;
	}
	__sync_fetch_and_add(count, 1);
	return true;
}

/*
 * How many events this one's stack stands for, or 0 to take none. The chance depends only on
 * earlier events, so a burst's weight never lands on the stack that happens to follow it.
 */
static __always_inline u32 stack_weight(struct activity *state, u64 now)
{
	if (now - state->second_start > SECOND) {
		state->second_start = now;
		state->matches_this_second = 0;
	}
	void *ring = get_ring();
	bool crowded = !ring || ring_is_fuller_than(ring, 1, 2);
	u32 weight = state->matches_this_second++ / (crowded ? EXACT_STACKS_WHEN_CROWDED : EXACT_STACKS) + 1;

	return bpf_get_prandom_u32() % weight ? 0 : weight;
}

static __always_inline struct activity *count_call(void)
{
	u32 zero = 0;
	struct activity *state = bpf_map_lookup_elem(&activity, &zero);

	if (state)
		state->calls++;
	return state;
}

static __always_inline u64 address_if_read(const void *record)
{
	return filter_fields || key_count ? address_of(record) : 0;
}

/* Not inlined: its variables and those of `count_split` together would exceed a program's stack. */
static __noinline void send_event_stack(void *ctx, const struct settings *settings, u32 event, u32 weight)
{
	struct stack_cause cause = { stack_source, context_beneath(settings, 0), weight, .detail = { event } };

	send_stack(ctx, &cause, true);
}

static __always_inline void on_event(void *ctx, struct activity *state, u32 event, u64 record)
{
	struct settings *settings = get_settings();

	if (!state || !settings || !work_is_wanted(settings))
		return;
	if (filter_fields && !passes_filter(event, record))
		return;
	if (!key_count || !count_split(event, record)) {
		u64 *count = bpf_map_lookup_elem(&counts, &event);

		if (count)
			__sync_fetch_and_add(count, 1);
	}
	if (!note_time && !stack_source)
		return;
	state->last_match = bpf_ktime_get_ns();
	u32 weight = stack_source ? stack_weight(state, state->last_match) : 0;

	if (weight)
		send_event_stack(ctx, settings, event, weight);
}

SEC("tracepoint")
int on_record(void *ctx)
{
	on_event(ctx, count_call(), bpf_get_attach_cookie(ctx), address_if_read(ctx));
	/* Returning 0 would hide the event from every other user of perf. */
	return 1;
}

SEC("raw_tp")
int on_bare_event(void *ctx)
{
	on_event(ctx, count_call(), bpf_get_attach_cookie(ctx), 0);
	return 0;
}

static __always_inline u32 syscall_event(bool at_exit, u64 number)
{
	u32 event = number < MAX_SYSCALLS ? syscall_events[at_exit][number] : 0;

	return event && !current_in_compat_syscall() ? event : 0;
}

SEC("raw_tp/sys_enter")
int on_syscall_entry(u64 *arguments)
{
	struct activity *state = count_call();
	struct syscall_record record = { .number = arguments[1] };
	u32 event = syscall_event(false, record.number);

	if (!event)
		return 0;
	if (filter_fields || key_count)
		regs_read_syscall_arguments(record.values, arguments[0]);
	on_event(arguments, state, event - 1, address_if_read(&record));
	return 0;
}

SEC("raw_tp/sys_exit")
int on_syscall_exit(u64 *arguments)
{
	struct activity *state = count_call();
	struct pt_regs *regs = (struct pt_regs *)bpf_task_pt_regs(bpf_get_current_task_btf());
	u64 number = ~0ULL;

	bpf_probe_read_kernel(&number, sizeof(number), &regs_syscall_number(regs));
	u32 event = syscall_event(true, number);
	struct syscall_record record = { .number = number, .values = { arguments[1] } };

	if (event)
		on_event(arguments, state, event - 1, address_if_read(&record));
	return 0;
}
