/*
 * Times the polls that receive packets in a busy-polling loop, and leaves out its idle spinning.
 *
 * The kernel reports only the end of a poll, and hands the last packets to the protocols after that.
 * So a poll with packets counts from the end of the poll before it to the end of the one after it.
 */
#include "task.h"
#include "task_clock.h"

/* The bit has had this place since Linux 5.10, in an enum that has no name to look it up by. */
#define NAPI_IN_BUSY_POLL (1 << 6)

struct hrtimer {
	void *function;
} KERNEL_TYPE;
struct napi_struct {
	unsigned long state;
	struct hrtimer timer;
} KERNEL_TYPE;

struct moment {
	/* A `task_time`, or 0 for none; and the `current_stay` in which it was read. */
	u64 time;
	u64 stay;
};

struct poll_cpu {
	u64 busy_nanoseconds;
	/* Of all three programs. */
	u64 runs;
	/* The loop that may be in progress, known by the address of its NAPI's timer. */
	u64 loop;
	/* The end of its last poll, and whether that received anything. */
	struct moment polled;
	u64 had_packets;
	/* Of the poll in progress. It stands in for the start of a loop's first poll. */
	struct moment first_packet;
	u64 padding[8];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct poll_cpu);
} cpus SEC(".maps");

/* This puts the type in the skeleton, from which user space takes its layout. */
struct poll_cpu poll_cpu_type;

static __always_inline struct poll_cpu *count_run(void)
{
	u32 number = bpf_get_smp_processor_id();
	struct poll_cpu *cpu = bpf_map_lookup_elem(&cpus, &number);

	if (cpu)
		cpu->runs++;
	return cpu;
}

/* It stands still while the task is preempted, as by the reader that its poll has woken. */
static __always_inline u64 task_time(void)
{
	return bpf_ktime_get_ns() - time_off_cpu();
}

static __always_inline u64 time_in_stay(const struct moment *moment, u64 stay)
{
	return moment->stay == stay ? moment->time : 0;
}

/* Ends a stretch of a loop, and counts it if it held any work. */
static __always_inline void end_stretch(struct poll_cpu *cpu, u64 stay, u64 now, bool has_packets)
{
	u64 start = time_in_stay(&cpu->polled, stay) ?: time_in_stay(&cpu->first_packet, stay);

	if (start && (s64)(now - start) > 0 && (has_packets || cpu->had_packets))
		cpu->busy_nanoseconds += now - start;
	cpu->polled.time = cpu->first_packet.time = cpu->had_packets = 0;
}

static __always_inline bool is_in_task(void)
{
	struct settings *settings = get_settings();

	return settings && context_beneath(settings, 0) == CONTEXT_TASK;
}

SEC("raw_tp/napi_gro_receive_entry")
int poll_received(void *ctx)
{
	struct poll_cpu *cpu = count_run();

	if (cpu && !cpu->first_packet.time)
		cpu->first_packet = (struct moment){ task_time(), current_stay() };
	return 0;
}

SEC("tp_btf/napi_poll")
int poll_ended(u64 *ctx)
{
	struct napi_struct *napi = (void *)ctx[0];
	struct poll_cpu *cpu = count_run();
	bool has_packets = (int)ctx[1] > 0, is_in_loop = napi->state & NAPI_IN_BUSY_POLL;
	u64 loop = (u64)&napi->timer, stay = current_stay();

	if (!cpu)
		return 0;
	bool continues = cpu->loop == loop && cpu->polled.stay == stay;

	/* A loop clears the bit before its last poll. Any other poll without it is not a loop's. */
	if (!is_in_loop && !(continues && is_in_task())) {
		cpu->first_packet.time = 0;
		/* A softirq between two polls of a loop is counted as a softirq. */
		if (time_in_stay(&cpu->polled, stay))
			cpu->polled.time = task_time();
		return 0;
	}
	u64 now = task_time();

	if (!continues)
		cpu->polled.time = cpu->had_packets = 0;
	end_stretch(cpu, stay, now, has_packets);
	cpu->loop = is_in_loop ? loop : 0;
	if (is_in_loop) {
		cpu->polled = (struct moment){ now, stay };
		cpu->had_packets = has_packets;
	}
	return 0;
}

/* A loop that keeps the interrupt off ends by starting its NAPI's timer, on some kernels with no last poll. */
SEC("raw_tp/hrtimer_start")
int poll_deferred(u64 *ctx)
{
	struct poll_cpu *cpu = count_run();

	if (cpu && cpu->loop == ctx[0] && cpu->polled.stay == current_stay() && is_in_task())
		end_stretch(cpu, cpu->polled.stay, task_time(), cpu->first_packet.time);
	return 0;
}
