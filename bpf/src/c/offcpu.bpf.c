/*
 * Times each thread's waits, and takes the stacks of a sample of them.
 *
 * A stack is taken as its wait ends, when the length is known. The scheduler's tracepoint runs
 * before the switch, in the wrong address space and under the run queue's lock. So it only rings a
 * bell, for which the kernel sends this CPU an interrupt. That arrives as soon as interrupts are on
 * again: in the thread that has waited, before it has left the scheduler.
 */
#include "scheduler.h"
#include "stack.h"

/* Each class of waits is four times as long as the one before; the last begins at 1.07 s. */
#define LENGTH_CLASSES 8
#define SHORTEST_CLASS_BITS 18
/* From this class on, 67 ms, a wait may take the second half of the ring. */
#define LONG_CLASS 5
#define PLACES 128
#define SECOND_BITS 30
#define STATE_BITS 3
#define FIRST_SLEEPS 16

enum wait_state { WAIT_SLEEP, WAIT_IO, WAIT_RUNNABLE, WAIT_STOPPED, WAIT_FOR_WORK };

struct wait {
	/* 0 while the thread runs. */
	u64 start;
	/* Up to when it has been reported; and the two counters at that moment. */
	u64 reported;
	u64 run_delay;
	u64 throttled_time;
	u32 state;
	u16 has_sent_stack;
	/* Up to FIRST_SLEEPS. */
	u16 sleeps;
};

/* Precedes a struct stack_record, or if the stack was sent before, a struct stack_cause. */
struct lasting_wait {
	u64 task;
	u64 time;
	u32 tid;
	u32 has_stack;
};

/* The waits of about one length at about one place. Of each run of `period`, one is taken. */
struct stratum {
	u32 second;
	u32 count;
	u32 count_before;
	u32 period;
	u32 position;
	u32 chosen;
};

struct length_class {
	u32 second;
	u32 taken;
};

struct cpu_state {
	/* The stack that the next interrupt is to take; its weight is 0 if there is none. */
	struct stack_cause due;
	u64 due_thread;
	struct length_class classes[LENGTH_CLASSES];
};

const volatile u32 source, own_pid;
const volatile u64 min_nanoseconds;
/* About how many stacks one place gives in a second on each CPU. */
const volatile u32 stacks_of_a_place;
const volatile u32 unwinder_warns_of_return_probes;

/* Whether all targets are watched, and not only those in `watched`; and since when. */
u64 watches_all, watched_since;
/* A reading leaves new sleeps that are younger than this for the next. */
u64 youngest_sleep;
u64 table_full, interrupts_missed;

/* These put the types in the skeleton. */
enum wait_state wait_state_type;
struct lasting_wait *lasting_wait_type;

/* By the address of the task. Task storage would allocate under the run queue's lock. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, u64);
	__type(value, struct wait);
} waits SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u8);
} watched SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct cpu_state);
} cpus SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, LENGTH_CLASSES * PLACES);
	__type(key, u32);
	__type(value, struct stratum);
} strata SEC(".maps");

/*
 * Nobody reads them: waking a ring's reader is the one way for a program to raise an interrupt. Each
 * CPU has its own, since a ring raises none while another CPU has yet to take the last.
 */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, u32);
	__array(values, struct stack_ring);
} bells SEC(".maps");

static __always_inline struct cpu_state *this_cpu(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&cpus, &zero);
}

static __always_inline bool is_watched(struct task_struct *task)
{
	struct settings *settings = get_settings();

	if (!settings)
		return false;
	u32 pid = task_pid(settings, task);

	return pid != own_pid && (watches_all || bpf_map_lookup_elem(&watched, &pid)) &&
	       (!settings->target_kinds || matches_targets(task));
}

static __always_inline enum wait_state state_of(struct task_struct *task)
{
	u32 state = scheduled(task)->__state;

	if (!state)
		return WAIT_RUNNABLE;
	if ((state & (TASK_STOPPED_OR_TRACED | TASK_FROZEN)) || BPF_CORE_READ_BITFIELD(scheduled(task), frozen))
		return WAIT_STOPPED;
	if ((state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) == TASK_UNINTERRUPTIBLE ||
	    BPF_CORE_READ_BITFIELD(scheduled(task), in_iowait))
		return WAIT_IO;
	return task->flags & (PF_KTHREAD | PF_IO_WORKER) ? WAIT_FOR_WORK : WAIT_SLEEP;
}

static __always_inline struct wait *add_wait(u64 key, const struct wait *wait)
{
	if (bpf_map_update_elem(&waits, &key, wait, BPF_NOEXIST))
		__sync_fetch_and_add(&table_full, 1);
	return bpf_map_lookup_elem(&waits, &key);
}

static __always_inline u64 at_most(s64 value, u64 limit)
{
	return value < 0 ? 0 : value < limit ? value : limit;
}

/*
 * Describes the part of a wait that has not been reported, and moves its counters on. The details are
 * the wait's start, the time that it was runnable, and above the state the time that it was throttled.
 */
static __always_inline void report(struct wait *wait, struct task_struct *task, u64 now, struct stack_cause *cause)
{
	u64 duration = at_most(now - wait->reported, now);
	u64 delay = run_delay(task), throttled = throttled_time(task);
	u64 runnable = wait->state == WAIT_RUNNABLE ? duration : at_most(delay - wait->run_delay, duration);

	cause->source = source;
	cause->context = CONTEXT_TASK;
	/* A kernel thread that sleeps has nothing to do, so only its wait for a CPU counts. */
	cause->duration = wait->state == WAIT_FOR_WORK ? runnable : duration;
	cause->detail[0] = wait->start;
	cause->detail[1] = runnable;
	cause->detail[2] = at_most(throttled - wait->throttled_time, runnable) << STATE_BITS | wait->state;
	wait->run_delay = delay;
	wait->throttled_time = throttled;
}

static __always_inline u32 length_class(u64 nanoseconds)
{
	u32 class = 0;

	for (u32 step = 0; step < LENGTH_CLASSES - 1; step++)
		class += nanoseconds >> (SHORTEST_CLASS_BITS + 2 * step) != 0;
	return class;
}

/*
 * For how many waits this one's stack is to stand; 0 to take none. A wait competes only with those of
 * its own length, and mostly with those of its own place. So a rare wait is always taken.
 */
__noinline int choose_weight(u32 class, u32 place, u32 second)
{
	struct cpu_state *cpu = this_cpu();
	u32 index = class * PLACES + place % PLACES;
	struct stratum *stratum = bpf_map_lookup_elem(&strata, &index);

	if (!cpu || !stratum)
		return 0;
	struct length_class *all = &cpu->classes[class % LENGTH_CLASSES];

	if (all->second != second)
		*all = (struct length_class){ second };
	if (stratum->second != second)
		*stratum = (struct stratum){ second, .count_before = stratum->second + 1 == second ? stratum->count : 0 };
	if (stratum->position == stratum->period) {
		u64 rate = stratum->count > stratum->count_before ? stratum->count : stratum->count_before;
		u64 halvings = all->taken / (4 * stacks_of_a_place);

		stratum->period = at_most((rate << (halvings & 15)) / stacks_of_a_place, 1 << 30) + 1;
		stratum->position = 0;
		stratum->chosen = bpf_get_prandom_u32() % stratum->period;
	}
	stratum->count++;
	if (stratum->position++ != stratum->chosen)
		return 0;
	all->taken++;
	return stratum->period;
}

/* The same for the threads of a process that wait in one call at one depth. */
static __always_inline u32 place_of(struct task_struct *task, u32 state)
{
	struct pt_regs *user = (struct pt_regs *)bpf_task_pt_regs(task);
	u64 mixed = regs_instruction_pointer(user) + (regs_stack_pointer(user) % PAGE_BYTES << 20) +
		    ((u64)task->tgid << 32) + state;

	return mixed * 0x9e3779b97f4a7c15ULL >> 40;
}

static __always_inline void end_wait(struct wait *wait, struct task_struct *task, u64 now)
{
	struct cpu_state *cpu = this_cpu();
	struct stack_cause cause = {};
	bool was_reported = wait->has_sent_stack;

	report(wait, task, now, &cause);
	if (!cpu || (cause.duration < min_nanoseconds && !(was_reported && cause.duration)))
		return;
	u32 class = length_class(cause.duration);

	cause.weight = (u32)choose_weight(class, place_of(task, wait->state), now >> SECOND_BITS);
	if (!cause.weight || !is_watched(task))
		return;
	u32 number = bpf_get_smp_processor_id();
	void *ring = get_ring(), *bell = bpf_map_lookup_elem(&bells, &number);
	bool has_room = ring && bell && (class >= LONG_CLASS || !(ring_is_fuller_than(ring, 1, 2) || ring_is_fuller_than(bell, 1, 2)));

	if (!count_unless_sent(has_room && !bpf_ringbuf_output(bell, &number, 0, BPF_RB_FORCE_WAKEUP)))
		return;
	if (cpu->due.weight)
		__sync_fetch_and_add(&interrupts_missed, 1);
	cpu->due = cause;
	cpu->due_thread = task->pid;
}

/* Returns the time, if it was read. */
static __always_inline u64 begin_wait(struct task_struct *task, bool is_preempted)
{
	u64 key = (u64)task;

	if (unlikely(scheduled(task)->__state == TASK_DEAD)) {
		bpf_map_delete_elem(&waits, &key);
		return 0;
	}
	struct wait *wait = bpf_map_lookup_elem(&waits, &key);

	if (!wait && is_watched(task))
		wait = add_wait(key, &(struct wait){});
	if (!wait)
		return 0;
	wait->run_delay = finished_run_delay(task);
	wait->throttled_time = throttled_time(task);
	wait->state = is_preempted ? WAIT_RUNNABLE : state_of(task);
	wait->has_sent_stack = false;
	if (unlikely(wait->sleeps < FIRST_SLEEPS) && wait->state == WAIT_SLEEP) {
		wait->sleeps++;
		introduce_program();
	}
	return wait->start = wait->reported = bpf_ktime_get_ns();
}

SEC("tp_btf/sched_switch")
int switch_tasks(u64 *ctx)
{
	struct task_struct *prev = (void *)ctx[1], *next = (void *)ctx[2];
	u64 now = prev->pid ? begin_wait(prev, (u8)ctx[0]) : 0, key = (u64)next;
	struct wait *wait = next->pid ? bpf_map_lookup_elem(&waits, &key) : NULL;

	if (!wait || !wait->start)
		return 0;
	now = now ?: bpf_ktime_get_ns();
	if (unlikely((s64)(now - wait->start) >= (s64)min_nanoseconds))
		end_wait(wait, next, now);
	wait->start = 0;
	return 0;
}

SEC("raw_tp/" IRQ_WORK_TRACEPOINT)
int take_stack(void *ctx)
{
	struct cpu_state *cpu = this_cpu();

	if (!cpu || !cpu->due.weight)
		return 0;
	struct stack_cause cause = cpu->due;

	cpu->due.weight = 0;
	if (cpu->due_thread == (u32)bpf_get_current_pid_tgid())
		send_stack(ctx, &cause, true);
	else
		__sync_fetch_and_add(&interrupts_missed, 1);
	return 0;
}

struct llist_head___offcpu {
	void *first;
} KERNEL_TYPE;
struct task_struct___offcpu {
	struct llist_head___offcpu rethooks;
} KERNEL_TYPE;

/* The warning is only for a runnable task, but any may be woken during the walk. */
static __always_inline bool may_be_unwound(struct task_struct *task)
{
	struct task_struct___offcpu *probed = (void *)task;

	return !unwinder_warns_of_return_probes || !bpf_core_field_exists(probed->rethooks) ||
	       !BPF_CORE_READ(probed, rethooks.first);
}

/* Another task's memory is out of reach here, so user space copies the span. */
static __always_inline void describe_waiting(struct stack_record *record, struct task_struct *task)
{
	struct settings *settings = get_settings();
	struct user_span span = {};
	u64 no_goroutine[2] = {};
	long bytes = may_be_unwound(task) ? bpf_get_task_stack(task, record->kernel, sizeof(record->kernel), 0) : 0;

	if (!settings)
		return;
	find_span_of(task, settings, no_goroutine, &span);
	record->flags = span.flags;
	record->stack_start = span.start;
	record->stack_end = span.end;
	record->missing_pages = 0;
	record->kernel_frames = bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
	describe_task(record, task, settings);
}

/* Used only by the one thread that reads the waits. */
struct stack_record lasting_record;

/* When its buffer is full, the kernel drops the task's output and runs the iterator again. */
static __always_inline bool write_lasting(struct bpf_iter__task *ctx, struct task_struct *task, struct lasting_wait *header)
{
	if (header->has_stack)
		describe_waiting(&lasting_record, task);
	return !bpf_seq_write(ctx->meta->seq, header, sizeof(*header)) &&
	       !bpf_seq_write(ctx->meta->seq, &lasting_record,
			      header->has_stack ? sizeof(lasting_record) : sizeof(lasting_record.cause));
}

/* Reports the waits that are in progress, those that began before the hook was attached too. */
SEC("iter/task")
int report_lasting(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	struct settings *settings = get_settings();

	if (!task || !settings || scheduled(task)->exit_state)
		return 0;
	u64 key = (u64)task, now = bpf_ktime_get_ns();
	struct wait *wait = bpf_map_lookup_elem(&waits, &key);

	if (!is_watched(task)) {
		if (wait)
			bpf_map_delete_elem(&waits, &key);
		return 0;
	}
	if (BPF_CORE_READ_BITFIELD(scheduled(task), on_cpu))
		return 0;
	enum wait_state state = state_of(task);

	if (!wait) {
		u64 start = now - at_most(time_since_arrival(task), now - 1);
		struct wait found = { start, start > watched_since ? start : watched_since, run_delay(task),
				      throttled_time(task), state };

		if (state == WAIT_FOR_WORK)
			return 0;
		wait = add_wait(key, &found);
	}
	if (!wait || !wait->start || (s64)(now - wait->start) < (s64)min_nanoseconds)
		return 0;
	struct stack_cause *cause = &lasting_record.cause;
	struct lasting_wait header = { key, now, task_tid(settings, task), !wait->has_sent_stack };

	/* User space forgets the stack of a wait that readings leave out. It may end before the next. */
	if (state == WAIT_SLEEP && header.has_stack && now - wait->start < youngest_sleep) {
		struct seen *seen = get_seen();

		cause->source = INTRODUCTION;
		if (seen && needs_introduction(task, seen))
			write_lasting(ctx, task, &header);
		return 0;
	}
	/* The freezer of cgroup v1 changes a sleeping task's state without waking it. */
	if (state != WAIT_RUNNABLE && wait->state != WAIT_RUNNABLE)
		wait->state = state;
	struct wait after = *wait;

	report(&after, task, now, cause);
	if (!cause->duration)
		return 0;
	if (state == WAIT_RUNNABLE && is_throttled(task))
		cause->detail[2] = cause->detail[1] << STATE_BITS | wait->state;
	if (!write_lasting(ctx, task, &header) || wait->start != after.start)
		return 0;
	wait->reported = now;
	wait->run_delay = after.run_delay;
	wait->throttled_time = after.throttled_time;
	wait->has_sent_stack = true;
	return 0;
}
