/* Sends each event's record to user space, and each system call with its arguments, result and duration. */
#include "events_filter.h"

#define MAX_SYSCALLS 512
#define MAX_TEXTS 6
#define RECORD_BYTES 512
/* In place of a rule's number. */
#define NEVER 0
#define ALWAYS 0xffff

/* What to do at one tracepoint, or at the entry or the exit of one system call. */
struct hook {
	/* The rules, numbered from 1, that an event must pass to be sent, and to turn tracing on and off. */
	u16 print;
	u16 start;
	u16 stop;
	u16 record_bytes;
	/* The values that lie outside the record. The first without a size ends the list. */
	struct field texts[MAX_TEXTS];
};

/* The record follows, and then each text. */
struct traced {
	u64 time;
	/* The same for the entry and the exit of a call, though execve may change the thread's id. */
	u64 task;
	u32 hook;
	u32 pid;
	u32 tid;
	u32 cpu;
	u8 comm[COMM_BYTES];
	u32 context;
	u16 text_bytes[MAX_TEXTS];
};

struct scratch {
	struct traced header;
	u8 data[2 * 2048];
};

/* As the kernel's own records of syscalls:sys_enter_*, and then what the exit adds. */
struct call_record {
	u64 common;
	s64 number;
	u64 arguments[6];
	s64 result;
	u64 duration;
};

struct call {
	struct call_record record;
	u64 start;
	u64 was_sent;
};

enum program { PROGRAM_TRACEPOINT, PROGRAM_ENTRY, PROGRAM_EXIT, PROGRAMS };

/* By system call: the hook of its entry, counted from 1, or 0. That of its exit is the next. */
const volatile u16 syscall_hooks[MAX_SYSCALLS];
/* A command that has yet to be started, and where the stack of its stand-in begins. */
const volatile u32 held_pid, exec_number;
const volatile u64 held_stack;

u64 is_on, has_stopped, ring_full, table_full;

/* These put the types in the skeleton. */
struct traced *traced_type;
struct call_record *call_record_type;

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct hook);
} hooks SEC(".maps");

/* The processes that make or carry the output. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 64);
	__type(key, u32);
	__type(value, u8);
} left_out SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, u64);
	__type(value, struct call);
} calls SEC(".maps");

/* One for each program, since an interrupt's tracepoint may come inside another's. */
struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, PROGRAMS);
	__type(key, u32);
	__type(value, struct scratch);
} scratch SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} runs SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, PAGE_BYTES);
} output SEC(".maps");

static __always_inline void count_run(void)
{
	u32 zero = 0;
	u64 *count = bpf_map_lookup_elem(&runs, &zero);

	if (count)
		++*count;
}

__noinline int is_traced(u32 may_be_held)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct settings *settings = get_settings();

	if (!settings)
		return false;
	if (context_beneath(settings, 0) != CONTEXT_TASK)
		return true;
	u32 pid = task_pid(settings, task);

	if (held_pid && pid == held_pid && !may_be_held && task->mm->start_stack == held_stack)
		return false;
	return current_is_target(settings) && !bpf_map_lookup_elem(&left_out, &pid);
}

/* Returns the bytes that it has put at `to`. */
static __always_inline u64 copy_text(u8 *to, const struct field *field, u64 record)
{
	struct text text = {};
	long bytes;

	if (field->kind == FIELD_USER_BYTES) {
		bytes = field->size % MAX_TEXT_BYTES;
		struct field pointer = { FIELD_UNSIGNED, field->offset, sizeof(u64) };

		return bpf_probe_read_user(to, bytes, (void *)read_number(&pointer, record)) ? 0 : bytes;
	}
	if (!locate_text(&text, field, record))
		return 0;
	bytes = text.limit + 1;
	barrier_var(bytes);
	bytes = read_text((char *)to, (u64)bytes < MAX_TEXT_BYTES ? bytes : MAX_TEXT_BYTES, &text);
	/* Older kernels, 6.12 among them, do not count the zero of a process's empty text. */
	return bytes < 0 ? 0 : bytes ?: 1;
}

__noinline int append_text(struct scratch *out, u32 used, const struct field *field, u64 record)
{
	return out && field ? copy_text(&out->data[used % (sizeof(out->data) / 2)], field, record) : 0;
}

__noinline int send(u32 program, u32 index, u64 record, u64 time)
{
	struct scratch *out = bpf_map_lookup_elem(&scratch, &program);
	struct hook *hook = bpf_map_lookup_elem(&hooks, &index);
	struct task_struct *task = bpf_get_current_task_btf();
	struct settings *settings = get_settings();

	if (!out || !hook || !settings)
		return false;
	u64 used = hook->record_bytes % RECORD_BYTES;

	out->header = (struct traced){ time, (u64)task, index, task_pid(settings, task), task_tid(settings, task),
				       bpf_get_smp_processor_id(), .context = context_beneath(settings, 0) };
	bpf_get_current_comm(out->header.comm, COMM_BYTES);
	bpf_probe_read_kernel(out->data, used, (void *)record);
	for (u32 text = 0; text < MAX_TEXTS && hook->texts[text].size; text++)
		used += out->header.text_bytes[text] = append_text(out, used, &hook->texts[text], record);
	barrier_var(used);
	return !bpf_ringbuf_output(&output, out, sizeof(out->header) + used % sizeof(out->data), BPF_RB_NO_WAKEUP);
}

static __always_inline bool passes(u32 rule, u64 record)
{
	return rule != NEVER && (rule == ALWAYS || passes_filter(rule - 1, record));
}

/* Turns tracing on, sends the event, and turns it off, as far as the hook says. Returns whether it was to be sent. */
__noinline int meet(u32 program, u32 index, u64 record, u64 time, u32 is_owed)
{
	struct hook *hook = bpf_map_lookup_elem(&hooks, &index);

	if (!hook)
		return false;
	bool was_on = is_on;

	if (!was_on && passes(hook->start, record))
		is_on = true;
	bool is_sent = is_owed || (is_on && passes(hook->print, record));

	/* An exit says all that its entry did. */
	if (is_sent && !send(program, index, record, time) && program != PROGRAM_ENTRY)
		__sync_fetch_and_add(&ring_full, 1);
	if (was_on && passes(hook->stop, record)) {
		is_on = false;
		has_stopped = true;
	}
	return is_sent;
}

SEC("tracepoint")
int trace_record(void *ctx)
{
	count_run();
	if (is_traced(false))
		meet(PROGRAM_TRACEPOINT, bpf_get_attach_cookie(ctx), address_of(ctx), bpf_ktime_get_ns(), false);
	/* Returning 0 would hide the event from every other user of perf. */
	return 1;
}

SEC("raw_tp/sys_enter")
int trace_entry(u64 *arguments)
{
	u64 number = arguments[1], task = bpf_get_current_task();
	u32 hook = number < MAX_SYSCALLS ? syscall_hooks[number] : 0;

	count_run();
	if (!hook || current_in_compat_syscall() || !is_traced(number == exec_number))
		return 0;
	struct call call = { .record.number = number, .start = bpf_ktime_get_ns() };

	regs_read_syscall_arguments(call.record.arguments, arguments[0]);
	call.was_sent = meet(PROGRAM_ENTRY, hook - 1, address_of(&call.record), call.start, false);
	if (bpf_map_update_elem(&calls, &task, &call, BPF_ANY))
		__sync_fetch_and_add(&table_full, 1);
	return 0;
}

SEC("raw_tp/sys_exit")
int trace_exit(u64 *arguments)
{
	u64 task = bpf_get_current_task();
	struct call *entered = bpf_map_lookup_elem(&calls, &task);

	count_run();
	if (!entered)
		return 0;
	struct call call = *entered;
	u64 number = call.record.number;

	bpf_map_delete_elem(&calls, &task);
	call.record.result = arguments[1];
	call.record.duration = bpf_ktime_get_ns() - call.start;
	if (number < MAX_SYSCALLS && is_traced(false))
		meet(PROGRAM_EXIT, syscall_hooks[number], address_of(&call.record), call.start, call.was_sent);
	return 0;
}

/* A call that ends its thread has no exit. */
SEC("raw_tp/sched_process_exit")
int forget_thread(void *ctx)
{
	u64 task = bpf_get_current_task();

	bpf_map_delete_elem(&calls, &task);
	return 0;
}
