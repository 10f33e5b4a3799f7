/* Follows each call of one function from probe to probe, and times the lines that it passes. */
#include "task.h"

#define MAX_UNWOUND_AT_ONCE 256
#define NO_NODE 0xffff
#define ALWAYS 0xff

struct task_struct___lines {
	void *stack;
} KERNEL_TYPE;

enum site_flag {
	SITE_ENTRY = 1,
	/* It leaves the function if its condition holds and the frame is gone. */
	SITE_EXIT = 2,
	/* It starts a new visit even if its node is the current one. */
	SITE_REVISITS = 4,
	/* It may jump back to the entry, which is then no new call. */
	SITE_LOOPS_TO_ENTRY = 8,
};

/* A probe's cookie. A node is a source line or a basic block. */
union site {
	u64 cookie;
	struct {
		u16 index;
		u16 node;
		u8 flags;
		u8 condition;
	};
};

const volatile bool in_kernel;
const volatile bool in_goroutines;

/* Changes each time the probes are attached, since the calls in progress missed some of them. */
u32 epoch;
/* Whether calls that start now are followed. */
bool admitting;

/* The innermost call of a thread is at depth 0, and those that wait for it at 1 and on. */
struct frame_key {
	u64 thread;
	u32 stack;
	u32 depth;
};

struct frame {
	u64 entry_sp;
	u64 visit_start;
	u64 last_hit;
	/* The probes hit in this visit and in this call, those of recursive calls included. */
	u64 visit_hits;
	u64 call_hits;
	u32 epoch;
	u32 callers;
	union site last_site;
	u64 node;
};

struct totals {
	u64 hits;
	u64 calls;
	u64 returns;
	u64 lost;
};

struct node_time {
	u64 visits;
	u64 nanoseconds;
	u64 hits;
	u64 longest;
	u64 hits_in_longest;
};

/* The time from a probe to the next one. */
struct site_gap {
	u64 hits;
	u64 typical;
};

#define MAP(name, kind, key_type, value_type)  \
	struct {                               \
		__uint(type, kind);            \
		__uint(max_entries, 1);        \
		__type(key, key_type);         \
		__type(value, value_type);     \
	} name SEC(".maps")

MAP(frames, BPF_MAP_TYPE_HASH, struct frame_key, struct frame);
MAP(totals, BPF_MAP_TYPE_PERCPU_ARRAY, u32, struct totals);
MAP(node_times, BPF_MAP_TYPE_PERCPU_ARRAY, u32, struct node_time);
MAP(site_gaps, BPF_MAP_TYPE_PERCPU_ARRAY, u32, struct site_gap);
/* The key is the node that was left, above the one that followed. */
MAP(edges, BPF_MAP_TYPE_PERCPU_HASH, u32, u64);

/* A uprobe's program can be preempted by another run of itself. */
#define add(counter, amount) __sync_fetch_and_add(&(counter), amount)

/* Names the running thread's stack, and returns the stack pointer within it. */
static __always_inline u64 locate(struct pt_regs *regs, struct frame_key *key)
{
	u64 sp = regs_stack_pointer(regs), top = 0;

	key->thread = bpf_get_current_pid_tgid();
	if (in_kernel) {
		struct task_struct___lines *task = (void *)bpf_get_current_task();

		/* Every idle task has PID 0, and interrupts have a stack of their own. */
		key->thread = (u64)task;
		key->stack = sp - (u64)BPF_CORE_READ(task, stack) > KERNEL_STACK_BYTES;
	} else if (in_goroutines) {
		/* A goroutine changes threads, and its stack is moved as it grows. */
		key->stack = key->thread >> 32;
		key->thread = regs_goroutine(regs);
		bpf_probe_read_user(&top, sizeof(top), (void *)key->thread + sizeof(top));
	}
	return sp - top;
}

static __always_inline bool call_is_wanted(void)
{
	struct settings *settings = get_settings();

	if (!admitting || !settings)
		return false;
	if (current_is_target(settings))
		return true;
	/* The kernel counts a breakpoint in its own code as an NMI, and so as one more interrupt. */
	bool by_breakpoint = preempt_count(settings) >> (settings->hardirq_shift + 4) & 1;

	return in_kernel && context_beneath(settings, by_breakpoint) != CONTEXT_TASK;
}

/* Ends the innermost call. Returns the entry's stack pointer of the one before it, or ~0. */
static __always_inline u64 pop_frame(const struct frame_key *key, struct frame *frame)
{
	struct frame_key waiting = { key->thread, key->stack, frame->callers };
	struct frame *caller = frame->callers ? bpf_map_lookup_elem(&frames, &waiting) : NULL;
	u64 hits = frame->call_hits;

	if (!caller) {
		bpf_map_delete_elem(&frames, key);
		return ~0ULL;
	}
	*frame = *caller;
	frame->visit_hits += hits;
	frame->call_hits += hits;
	bpf_map_delete_elem(&frames, &waiting);
	return frame->entry_sp;
}

/* Drops a call that an exception or a longjmp ended. Returns whether the next is gone too. */
__noinline int drop_dead_frame(const struct frame_key *key, u64 live_sp)
{
	if (!key)
		return false;
	/* Older verifiers take a map's key from the stack, but not through an argument. */
	struct frame_key own = *key;
	struct frame *frame = bpf_map_lookup_elem(&frames, &own);

	return frame && pop_frame(&own, frame) < live_sp;
}

static __always_inline struct frame *innermost_frame(const struct frame_key *key, u64 sp, bool at_entry)
{
	struct frame *frame = bpf_map_lookup_elem(&frames, key);

	if (!frame)
		return NULL;
	if (frame->epoch != epoch) {
		bpf_map_delete_elem(&frames, key);
		return NULL;
	}
	u64 live_sp = sp + (at_entry && !(frame->last_site.flags & SITE_LOOPS_TO_ENTRY));

	if (frame->entry_sp >= live_sp)
		return frame;
	for (int dropped = 0; dropped < MAX_UNWOUND_AT_ONCE; dropped++)
		if (!drop_dead_frame(key, live_sp))
			break;
	return bpf_map_lookup_elem(&frames, key);
}

static __always_inline struct frame *push_frame(const struct frame_key *key, struct frame *caller,
						u64 sp, union site site, u64 now)
{
	struct frame frame = { sp, now, now, .call_hits = 1, .epoch = epoch, .node = site.node };

	if (!caller) {
		bpf_map_update_elem(&frames, key, &frame, BPF_ANY);
		return bpf_map_lookup_elem(&frames, key);
	}
	frame.callers = caller->callers + 1;
	struct frame_key waiting = { key->thread, key->stack, frame.callers };

	if (bpf_map_update_elem(&frames, &waiting, caller, BPF_ANY))
		return NULL;
	*caller = frame;
	return caller;
}

/* Follows the median: it drops at once from a slow start, and an outlier moves it by 3%. */
static __always_inline void note_gap(u32 index, u64 gap)
{
	struct site_gap *site = bpf_map_lookup_elem(&site_gaps, &index);

	if (!site)
		return;
	u64 typical = site->typical, step = typical / 32 + 1;

	add(site->hits, 1);
	if (!typical || gap < typical / 2)
		site->typical = gap;
	else
		site->typical = gap > typical ? typical + step : typical - step;
}

/* Ends the current visit, and starts one of `next`. */
static __always_inline void change_node(struct frame *frame, struct totals *sums, u32 next, u64 now)
{
	u32 node = frame->node, edge = node << 16 | next;
	struct node_time *time = bpf_map_lookup_elem(&node_times, &node);
	u64 *count = bpf_map_lookup_elem(&edges, &edge);
	u64 taken = now - frame->visit_start, zero = 0;

	if (!count) {
		bpf_map_update_elem(&edges, &edge, &zero, BPF_NOEXIST);
		count = bpf_map_lookup_elem(&edges, &edge);
	}
	add(*(count ?: &sums->lost), 1);
	if (time) {
		add(time->visits, 1);
		add(time->nanoseconds, taken);
		add(time->hits, frame->visit_hits);
		if (taken > time->longest) {
			time->longest = taken;
			time->hits_in_longest = frame->visit_hits;
		}
	}
	frame->node = next;
	frame->visit_start = now;
	frame->visit_hits = 0;
}

static __always_inline int on_site(struct pt_regs *regs)
{
	u64 now = bpf_ktime_get_ns();
	union site site = { bpf_get_attach_cookie(regs) };
	struct frame_key key = {};
	u32 zero = 0;
	struct totals *sums = bpf_map_lookup_elem(&totals, &zero);

	if (!sums)
		return 0;
	add(sums->hits, 1);
	u64 sp = locate(regs, &key);
	struct frame *frame = innermost_frame(&key, sp, site.flags & SITE_ENTRY);

	if ((site.flags & SITE_ENTRY) && (!frame || frame->entry_sp != sp)) {
		/* A recursive call is followed with its caller, whose lines it would otherwise pass for. */
		if (!frame && !call_is_wanted())
			return 0;
		frame = push_frame(&key, frame, sp, site, now);
		add(*(frame ? &sums->calls : &sums->lost), 1);
	} else if (frame) {
		note_gap(frame->last_site.index, now - frame->last_hit);
		frame->visit_hits++;
		frame->call_hits++;
		if (site.node != NO_NODE && (site.node != frame->node || (site.flags & SITE_REVISITS)))
			change_node(frame, sums, site.node, now);
	}
	if (!frame)
		return 0;
	frame->last_hit = now;
	frame->last_site = site;
	if ((site.flags & SITE_EXIT) && sp == frame->entry_sp &&
	    (site.condition == ALWAYS || regs_jump_is_taken(regs_flags(regs), site.condition))) {
		change_node(frame, sums, NO_NODE, now);
		add(sums->returns, 1);
		pop_frame(&key, frame);
	}
	return 0;
}

SEC("kprobe")
int on_probe(struct pt_regs *regs)
{
	return on_site(regs);
}

SEC("uprobe.multi")
int on_probes(struct pt_regs *regs)
{
	return on_site(regs);
}
