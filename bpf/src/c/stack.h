/* Sends the running task's kernel stack and a copy of its user stack to be unwound in user space. */
#pragma once

#include "goroutine.h"
#include "recipe.h"

#define MAX_KERNEL_FRAMES 96
#define MAX_STACK_PAGES 64
#define CHAIN_FRAMES 128
#define GOROUTINE_LINK 8
#define CHAIN_SKIPPED_FRAMES 512
/* Of a stack that is longer than the cap, this much below its top is copied too. */
#define ROOT_BYTES (32 << 10)
/* A stack's top is no further from the stack pointer than this. */
#define MAX_STACK_SPAN (64ULL << 20)

/* Samples come evenly, so their ring may get fuller. It is also worth more sizes of record, each of which takes time to verify. */
#ifdef IS_SAMPLER
#define WAKING_THIRDS 2
#else
#define WAKING_THIRDS 1
#endif

enum stack_flag {
	STACK_HAS_USER = 1,
	/* The copy ends at the top of the stack, and not at the cap. */
	STACK_IS_WHOLE = 2,
	/* Inside execve, where the saved registers may belong to the program that was replaced. */
	STACK_IN_EXEC = 4,
	/* A timer took it, so the innermost kernel address is no return address. */
	STACK_INTERRUPTED = 8,
	/* The runtime has more frames than were attached. */
	STACK_FRAMES_CUT = 16,
	/* User space is to look at once, while the names of its code can still be read. */
	STACK_HAS_NEWS = 32,
};

/* The source of a record that has no stack. */
#define INTRODUCTION 0xffffffff

/* Why a stack is taken. */
struct stack_cause {
	/* The number that user space gave the source. */
	u32 source;
	/* An enum context. */
	u32 context;
	/* How many occurrences this stack stands for. */
	u64 weight;
	/* For a call that has just ended, its nanoseconds. */
	u64 duration;
	/* The source's own. */
	u64 detail[3];
};

/*
 * Where user stack was copied, a struct frame_chain follows, and then whole pages, the first being
 * the one that holds `stack_start`.
 */
struct stack_record {
	struct stack_cause cause;
	u64 time;
	u64 cgroup;
	u32 pid;
	u32 tid;
	u32 cpu;
	u16 flags;
	u16 kernel_frames;
	u8 comm[COMM_BYTES];
	u8 process_comm[COMM_BYTES];
	u64 stack_start;
	u64 stack_end;
	/* A bit for each page that could not be read. */
	u64 missing_pages;
	/* What its attachments bear, and the `id` of the recipe that was followed; 0 for none. */
	u64 token;
	u64 recipe;
	struct recipe_key program;
	u64 code_start;
	u64 thread_pointer;
	u64 registers[sizeof(struct pt_regs) / sizeof(u64)];
	u64 kernel[MAX_KERNEL_FRAMES];
};

/*
 * The frame-pointer chain beyond the copied pages. It ends at the first `frame` that is 0. A first link
 * whose `frame` is GOROUTINE_LINK has the stack pointer and the address of a goroutine that waits.
 */
struct frame_chain {
	struct chain_link {
		u64 frame;
		u64 caller_frame;
		u64 return_address;
	} links[CHAIN_FRAMES + 1];
};

struct user_span {
	u64 start;
	u64 end;
	u64 top;
	u64 flags;
	u64 token;
	u64 recipe;
};

__noinline int add_links(struct frame_chain *chain, u64 frame, bool after_goroutine)
{
	u64 saved[2];

	if (!chain)
		return 0;
	for (u32 i = after_goroutine ? 2 : 0; i < CHAIN_FRAMES; i++) {
		chain->links[i].frame = 0;
		/* Without frame pointers the register holds anything; a read that faults is slow. */
		if (!may_be_user_pointer(frame) || bpf_probe_read_user(saved, sizeof(saved), (void *)frame))
			return 0;
		chain->links[i] = (struct chain_link){ frame, saved[0], saved[1] };
		frame = saved[0];
	}
	chain->links[CHAIN_FRAMES].frame = 0;
	return 0;
}

/* The chain leads past the cap, and from Go's system stack back to the goroutine's. */
__noinline int walk_frame_chain(struct frame_chain *chain, const struct stack_record *record)
{
	if (!chain || !record)
		return 0;
	/* In links that are yet to be written, since a program and its callees share 512 bytes of stack. */
	struct goroutine *waiting = (void *)&chain->links[2];
	const struct pt_regs *user = (void *)record->registers;
	u64 frame = regs_frame_pointer(user), start = record->stack_start, end = record->stack_end;

	for (int i = 0; i < CHAIN_SKIPPED_FRAMES; i++) {
		if (frame < start || frame + 2 * sizeof(u64) > end)
			break;
		bpf_probe_read_user(&frame, sizeof(frame), (void *)frame);
	}
	/* Go ends the chain where it leaves a goroutine to grow its stack. */
	if (!frame && read_waiting_goroutine(waiting, regs_goroutine(user), regs_stack_pointer(user))) {
		chain->links[0] = (struct chain_link){ GOROUTINE_LINK, waiting->sp, waiting->pc };
		frame = waiting->frame_pointer ?: waiting->former_frame_pointer;
		/* The function has no frame yet, so its return address is on top. */
		chain->links[1] = (struct chain_link){ waiting->sp - sizeof(u64), frame };
		bpf_probe_read_user(&chain->links[1].return_address, sizeof(u64), (void *)waiting->sp);
		return add_links(chain, frame, true);
	}
	return add_links(chain, frame, false);
}

/* The end of the stack that `sp` is on, or ~0 if that cannot be told. `bounds` may be a goroutine's. */
static __always_inline u64 stack_top(struct task_struct *task, const u64 bounds[2], u64 sp)
{
	/* The main thread's frames end below its arguments and environment, which are never read. */
	u64 main_top = task->mm->start_stack;
	/* glibc and musl put a thread's own data just above its stack. */
	u64 thread_top = thread_pointer(task);

	if (main_top - sp < MAX_STACK_SPAN)
		return main_top;
	if (sp - main_top < MAX_STACK_SPAN)
		return sp;
	if (bounds[0] <= sp && sp < bounds[1] && bounds[1] - bounds[0] < MAX_STACK_SPAN &&
	    may_be_user_pointer(bounds[0]) && may_be_user_pointer(bounds[1]))
		return bounds[1];
	return thread_top - sp < MAX_STACK_SPAN ? thread_top : ~0ULL;
}

/* Finds the used part of a task's user stack. */
static __always_inline void find_span_of(struct task_struct *task, const struct settings *settings,
					 const u64 bounds[2], struct user_span *span)
{
	struct pt_regs *user = (struct pt_regs *)bpf_task_pt_regs(task);

	/* Kernel threads have no user side; io_uring's workers have one that never ran. */
	if (!task->mm || !regs_stack_pointer(user))
		return;
	u64 sp = regs_stack_pointer(user);
	u64 top = stack_top(task, bounds, sp);

	span->start = sp - RED_ZONE_BYTES;
	span->end = (span->start & ~(PAGE_BYTES - 1)) + settings->stack_bytes;
	span->top = top;
	span->flags = STACK_HAS_USER;
	if (top <= span->end) {
		span->end = top;
		span->flags |= STACK_IS_WHOLE;
	}
}

/* A frame that is larger than the cap would otherwise hide its callers. */
__noinline int attach_root(u64 token, u64 copied_end, u64 top)
{
	u64 from = (top - ROOT_BYTES) & ~(ATTACHMENT_BYTES - 1);

	for (u32 i = 0; i <= ROOT_BYTES / ATTACHMENT_BYTES && from < top; i++, from += ATTACHMENT_BYTES) {
		u64 bytes = top - from < ATTACHMENT_BYTES ? top - from : ATTACHMENT_BYTES;
		struct attachment *attachment = from >= copied_end ? reserve_attachment(token, from) : NULL;

		if (!attachment)
			continue;
		barrier_var(bytes);
		bytes = ((bytes - 1) & (ATTACHMENT_BYTES - 1)) + 1;
		u64 failed = bpf_probe_read_user(attachment->words, bytes, (void *)from);

		attachment->used_words = (bytes / sizeof(u64)) & ((failed >> 63) - 1);
		bpf_ringbuf_submit(attachment, BPF_RB_NO_WAKEUP);
	}
	return 0;
}

/* The same for the running task, whose attachments are sent here. */
__noinline int prepare_user_stack(struct user_span *span)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct settings *settings = get_settings();
	struct pt_regs *user = (struct pt_regs *)bpf_task_pt_regs(task);
	/* A goroutine starts with the bounds of its stack. */
	u64 bounds[2] = {};

	if (!span || !settings || !task->mm)
		return 0;
	if (task->mm->start_stack - regs_stack_pointer(user) >= MAX_STACK_SPAN &&
	    may_be_user_pointer(regs_goroutine(user)))
		bpf_probe_read_user(bounds, sizeof(bounds), (void *)regs_goroutine(user));
	find_span_of(task, settings, bounds, span);
	if (!(span->flags & STACK_HAS_USER))
		return 0;
	struct frame_walk walk = { .token = bpf_ktime_get_ns() << 12 | (bpf_get_smp_processor_id() & 0xfff) };

	if (span->top > span->end && span->top != ~0ULL)
		attach_root(walk.token, span->end, span->top);
	if (settings->follows_runtimes)
		attach_runtime_frames(&walk);
	span->token = walk.token;
	span->recipe = walk.recipe;
	span->flags |= (walk.next ? STACK_FRAMES_CUT : 0) | (walk.has_news || wakes_for_young_process() ? STACK_HAS_NEWS : 0);
	return 0;
}

static __always_inline void describe_task(struct stack_record *record, struct task_struct *task,
					  const struct settings *settings)
{
	record->time = bpf_ktime_get_ns();
	record->cgroup = task_cgroup_id(settings, task);
	record->pid = task_pid(settings, task);
	record->tid = task_tid(settings, task);
	record->cpu = bpf_get_smp_processor_id();
	bpf_core_read(record->comm, COMM_BYTES, &task->comm);
	bpf_core_read(record->process_comm, COMM_BYTES, &task->group_leader->comm);
	bpf_probe_read_kernel(record->registers, sizeof(record->registers),
			      (void *)bpf_task_pt_regs(task));
	record->program = recipe_key_of(task);
	record->code_start = task->mm->start_code;
	record->thread_pointer = thread_pointer(task);
	if (BPF_CORE_READ_BITFIELD_PROBED(task, in_execve))
		record->flags |= STACK_IN_EXEC;
}

__noinline int describe_current(struct stack_record *record)
{
	struct settings *settings = get_settings();

	if (record && settings)
		describe_task(record, bpf_get_current_task_btf(), settings);
	return 0;
}

/* `pages` must be a constant: the verifier has to know a record's size. */
static __noinline bool send_record(void *ctx, const struct stack_cause *cause,
				   const struct user_span *span, bool with_kernel, u32 pages)
{
	struct stack_record *record;
	u64 user_bytes = pages ? sizeof(struct frame_chain) + pages * PAGE_BYTES : 0;
	void *ring = get_ring();

	if (!ring)
		return false;
	record = bpf_ringbuf_reserve(ring, sizeof(*record) + user_bytes, 0);
	if (!record)
		return false;
	record->cause = *cause;
	record->flags = span->flags;
	record->stack_start = span->start;
	record->stack_end = span->end;
	record->token = span->token;
	record->recipe = span->recipe;
	record->missing_pages = 0;
	record->kernel_frames = 0;
	describe_current(record);
	if (with_kernel) {
		long bytes = bpf_get_stack(ctx, record->kernel, sizeof(record->kernel), 0);

		record->kernel_frames = (u64)bytes / sizeof(u64);
	}

	/* The bounds are read back from the record, which keeps the verifier's paths alike. */
	volatile struct stack_record *written = record;
	struct frame_chain *chain = (void *)(record + 1);
	char *copy = (char *)(chain + 1);

	for (u32 page = 0; page < pages; page++) {
		u64 skip = page ? 0 : written->stack_start & (PAGE_BYTES - 1);
		u64 from = (written->stack_start & ~(PAGE_BYTES - 1)) + page * PAGE_BYTES + skip;
		u64 end = written->stack_end;

		if (from >= end)
			break;
		u64 bytes = end - from < PAGE_BYTES - skip ? end - from : PAGE_BYTES - skip;

		barrier_var(bytes);
		bytes = ((bytes - 1) & (PAGE_BYTES - 1)) + 1;
		/* A failure is a negative number, whose top bit marks the page. */
		u64 failed = bpf_probe_read_user(copy + page * PAGE_BYTES + skip, bytes, (void *)from);

		written->missing_pages |= (failed >> 63) << page;
	}
	if (pages)
		walk_frame_chain(chain, record);

	/* User space drains on a timer, and is woken only by news or when the ring begins to fill. */
	bool wakes = (written->flags & STACK_HAS_NEWS) | ring_is_fuller_than(ring, WAKING_THIRDS, 3);

	bpf_ringbuf_submit(record, wakes ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
	return true;
}

static __always_inline bool count_unless_sent(bool sent)
{
	u32 zero = 0;
	u64 *lost = sent ? NULL : bpf_map_lookup_elem(&shared_ring_lost, &zero);

	if (lost)
		__sync_fetch_and_add(lost, 1);
	return sent;
}

/* Sends the kernel stack alone. Returns false, and counts the loss, if the ring is full. */
static __always_inline bool send_kernel_stack(void *ctx, const struct stack_cause *cause)
{
	struct user_span none = {};

	return count_unless_sent(send_record(ctx, cause, &none, true, 0));
}

/* Whether a task's program has no recipe, and has not been introduced lately. That is counted apart from its stacks. */
static __always_inline bool needs_introduction(struct task_struct *task, struct seen *seen)
{
	struct settings *settings = get_settings();
	struct recipe_key key = recipe_key_of(task);

	return settings && settings->follows_runtimes && task->mm && !recipe_for(key) &&
	       program_is_new(seen, ~key.executable);
}

/*
 * Shows user space the running task if its program has no recipe, so that a runtime's is there in time for the
 * task's first stack. It reads nothing of the task's memory.
 */
__noinline int introduce_program(void)
{
	struct seen *seen = get_seen();
	struct stack_cause cause = { INTRODUCTION };
	struct user_span span = { .flags = STACK_HAS_USER | STACK_HAS_NEWS };

	if (seen && needs_introduction(bpf_get_current_task_btf(), seen) && may_wake(&seen->next_for_code, CODE_WAKEUP_NS))
		send_record(NULL, &cause, &span, false, 0);
	return 0;
}

static __always_inline bool send_span(void *ctx, const struct stack_cause *cause,
				      const struct user_span *span, bool with_kernel)
{
	u64 pages = (span->end - (span->start & ~(PAGE_BYTES - 1)) + PAGE_BYTES - 1) / PAGE_BYTES;

	barrier_var(pages);
#define SEND_IF_FITS(size)                                                                  \
	if (pages <= size) {                                                                \
		bool sent = count_unless_sent(send_record(ctx, cause, span, with_kernel, size)); \
		asm volatile("" ::"i"(size)); /* keeps the sizes from being merged */        \
		return sent;                                                                \
	}
	SEND_IF_FITS(0)
	SEND_IF_FITS(2)
	SEND_IF_FITS(3)
	SEND_IF_FITS(4)
#ifdef IS_SAMPLER
	SEND_IF_FITS(5)
	SEND_IF_FITS(6)
#endif
	SEND_IF_FITS(8)
#ifdef IS_SAMPLER
	SEND_IF_FITS(12)
#endif
	SEND_IF_FITS(16)
	SEND_IF_FITS(MAX_STACK_PAGES)
#undef SEND_IF_FITS
	return false;
}

/*
 * Sends the kernel stack (unless `with_kernel` is false, as in a uprobe) and, in a target task's
 * own context, the user stack. Returns false, and counts the loss, if the ring is full.
 */
static __always_inline bool send_stack(void *ctx, const struct stack_cause *cause, bool with_kernel)
{
	struct user_span span = {};
	struct settings *settings = get_settings();

	/* The kernel code at hand may hold the lock that a user read takes; see the sampler. */
	if (cause->context == CONTEXT_TASK && with_kernel && (!settings || settings->careful_user_reads))
		span.flags = bpf_get_current_task_btf()->mm ? STACK_HAS_USER : 0;
	else if (cause->context == CONTEXT_TASK)
		prepare_user_stack(&span);
	return send_span(ctx, cause, &span, with_kernel);
}
