/*
 * Looks at sockets that lose packets, and at the threads that should read them.
 *
 * User space names each by its address in the kernel. That may have been freed since, so everything is
 * read with helpers that cannot fault, and counts only if the inode or the start time is still the same.
 */
#include "scheduler.h"
#include "sockets.h"

#define SOCKETS 8
#define THREADS_OF_A_SOCKET 32
#define READING_CALLS 8
#define NO_QUOTA (~0ULL)
/* In task_struct.flags, before Linux 6.1. */
#define PF_FROZEN 0x10000

struct netns_core {
	int sysctl_somaxconn;
} KERNEL_TYPE;
struct net___readers {
	struct netns_core core;
} KERNEL_TYPE;
struct cfs_bandwidth___readers {
	s64 period;
	u64 quota;
	int nr_periods;
	int nr_throttled;
} KERNEL_TYPE;
struct task_group___readers {
	struct task_group___readers *parent;
	struct cfs_bandwidth___readers cfs_bandwidth;
} KERNEL_TYPE;
struct task_struct___readers {
	u64 start_time;
	unsigned long nvcsw;
	int wake_cpu;
} KERNEL_TYPE;

enum thread_state { THREAD_GONE, THREAD_RUNNABLE, THREAD_SLEEPING, THREAD_IO, THREAD_STOPPED, THREAD_FROZEN };

struct socket_slot {
	/* User space sets these two. */
	u64 file;
	u64 inode;
	u64 reads;
	u32 has_batched_reads;
	u32 is_open;
	u32 is_listener;
	u32 is_sized_by_program;
	u32 queued;
	u32 capacity;
	u32 somaxconn;
	u32 drops;
};

struct thread_slot {
	/* User space sets these two. */
	u64 task;
	u64 started;
	u64 running;
	u64 waiting;
	u64 sleeps;
	u64 quota;
	u64 period;
	u32 periods;
	u32 throttled_periods;
	u32 quota_level;
	u32 is_throttled;
	u32 state;
	u32 cpu;
};

struct thread_record {
	u64 id;
	u64 task;
	u64 started;
	u64 running;
	/* Nanoseconds since it was last given a CPU. */
	u64 rested;
	u64 cgroup;
	/* The process's id in the first PID namespace, and the two ids in ours. */
	u32 process;
	u32 pid;
	u32 tid;
	u16 cpu;
	u16 is_target;
	u8 comm[COMM_BYTES];
	u8 process_comm[COMM_BYTES];
};

struct reader {
	u64 thread;
	u64 inode;
};

/* The system calls that take from a socket. The first can take many packets at once. */
const volatile u32 reading_calls[READING_CALLS];

struct socket_slot sockets[SOCKETS];
struct thread_slot threads[SOCKETS * THREADS_OF_A_SOCKET];

/* These put the types in the skeleton. */
enum thread_state thread_state_type;
struct thread_record *thread_record_type;

/* User space empties it every second. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, SOCKETS * THREADS_OF_A_SOCKET);
	__type(key, struct reader);
	__type(value, u8);
} readers SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} calls SEC(".maps");

/* The next thread often gets the address of one that has just ended. */
static __always_inline u64 thread_id(u64 task)
{
	return task ^ BPF_CORE_READ((struct task_struct___readers *)task, start_time);
}

SEC("tp_btf/sys_enter")
int count_reads(u64 *ctx)
{
	u32 zero = 0, number = ctx[1];
	u64 *seen = bpf_map_lookup_elem(&calls, &zero), arguments[6];
	bool is_reading = false;

	if (seen)
		*seen += 1;
	for (int i = 0; i < READING_CALLS && !is_reading; i++)
		is_reading = number == reading_calls[i];
	if (!is_reading || current_in_compat_syscall())
		return 0;
	regs_read_syscall_arguments(arguments, ctx[0]);
	u64 task = bpf_get_current_task();
	struct file *file = file_of((void *)task, arguments[0]);
	u8 yes = 1;

	for (int i = 0; i < SOCKETS && file; i++) {
		if (sockets[i].file != (u64)file)
			continue;
		struct reader reader = { thread_id(task), BPF_CORE_READ(file, f_inode, i_ino) };

		if (reader.inode != sockets[i].inode)
			continue;
		__sync_fetch_and_add(&sockets[i].reads, 1);
		sockets[i].has_batched_reads |= number == reading_calls[0];
		if (!bpf_map_lookup_elem(&readers, &reader))
			bpf_map_update_elem(&readers, &reader, &yes, BPF_NOEXIST);
		break;
	}
	return 0;
}

__noinline int look_at_socket(u32 index)
{
	struct socket_slot *slot = &sockets[index % SOCKETS];
	struct file *file = (void *)slot->file;

	if (!file)
		return 0;
	struct sock___held *sk = receiving_sock(BPF_CORE_READ(file, private_data));
	struct net___readers *net = (void *)BPF_CORE_READ((struct sock *)sk, __sk_common.skc_net.net);

	slot->is_open = sk && BPF_CORE_READ(file, f_inode, i_ino) == slot->inode;
	slot->is_listener = BPF_CORE_READ((struct sock *)sk, __sk_common.skc_state) == TCP_LISTEN;
	slot->is_sized_by_program = (BPF_CORE_READ_BITFIELD_PROBED(sk, sk_userlocks) & SOCK_RCVBUF_LOCK) != 0;
	slot->drops = socket_drops(sk);
	slot->somaxconn = BPF_CORE_READ(net, core.sysctl_somaxconn);
	if (slot->is_listener) {
		slot->queued = BPF_CORE_READ(sk, sk_ack_backlog);
		slot->capacity = BPF_CORE_READ(sk, sk_max_ack_backlog);
	} else {
		slot->queued = BPF_CORE_READ(sk, sk_backlog.rmem_alloc.counter);
		slot->capacity = BPF_CORE_READ(sk, sk_rcvbuf);
	}
	return 0;
}

static __always_inline enum thread_state state_at(struct task_struct *task)
{
	u32 state = BPF_CORE_READ(scheduled(task), __state);

	if (BPF_CORE_READ(scheduled(task), exit_state))
		return THREAD_GONE;
	if (!state)
		return THREAD_RUNNABLE;
	if (state & TASK_STOPPED_OR_TRACED)
		return THREAD_STOPPED;
	if ((state & TASK_FROZEN) || (BPF_CORE_READ(task, flags) & PF_FROZEN) ||
	    BPF_CORE_READ_BITFIELD_PROBED(scheduled(task), frozen))
		return THREAD_FROZEN;
	return (state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) == TASK_UNINTERRUPTIBLE ? THREAD_IO : THREAD_SLEEPING;
}

/* Of the quotas above a thread, the one that has run out most often. */
static __always_inline void look_at_quota(struct thread_slot *slot, struct task_struct *task)
{
	struct task_group___readers *group = (void *)BPF_CORE_READ(scheduled(task), sched_task_group);

	slot->is_throttled = BPF_CORE_READ(scheduled(task), se.cfs_rq, throttle_count) > 0;
	slot->quota = slot->throttled_periods = 0;
	for (int level = 0; level <= QUOTA_ANCESTORS && group; level++, group = BPF_CORE_READ(group, parent)) {
		u64 quota = BPF_CORE_READ(group, cfs_bandwidth.quota);
		u32 throttled = BPF_CORE_READ(group, cfs_bandwidth.nr_throttled);

		if (quota == NO_QUOTA || (slot->quota && throttled <= slot->throttled_periods))
			continue;
		slot->quota = quota;
		slot->period = BPF_CORE_READ(group, cfs_bandwidth.period);
		slot->periods = BPF_CORE_READ(group, cfs_bandwidth.nr_periods);
		slot->throttled_periods = throttled;
		slot->quota_level = level;
	}
}

__noinline int look_at_thread(u32 index)
{
	struct thread_slot *slot = &threads[index % (SOCKETS * THREADS_OF_A_SOCKET)];
	struct task_struct *task = (void *)slot->task;
	struct task_struct___readers *more = (void *)task;

	if (!task)
		return 0;
	slot->state = BPF_CORE_READ(more, start_time) == slot->started ? state_at(task) : THREAD_GONE;
	slot->running = BPF_CORE_READ(scheduled(task), se.sum_exec_runtime);
	slot->sleeps = BPF_CORE_READ(more, nvcsw);
	if (bpf_core_field_exists(more->wake_cpu))
		slot->cpu = BPF_CORE_READ(more, wake_cpu);
	if (bpf_core_field_exists(scheduled(task)->sched_info.run_delay)) {
		u64 queued = BPF_CORE_READ(scheduled(task), sched_info.last_queued);
		s64 waited = queued ? scheduler_clock() - queued : 0;

		slot->waiting = BPF_CORE_READ(scheduled(task), sched_info.run_delay) + (waited > 0 ? waited : 0);
	}
	if (bpf_core_field_exists(struct cfs_bandwidth___readers, quota))
		look_at_quota(slot, task);
	return 0;
}

SEC("raw_tp")
int look(void *ctx)
{
	for (u32 i = 0; i < SOCKETS; i++)
		look_at_socket(i);
	for (u32 i = 0; i < SOCKETS * THREADS_OF_A_SOCKET; i++)
		look_at_thread(i);
	return 0;
}

SEC("iter/task")
int list_threads(struct bpf_iter__task *ctx)
{
	struct settings *settings = get_settings();
	struct task_struct *task = ctx->task;
	struct task_struct___readers *more = (void *)task;

	if (!settings || !task || scheduled(task)->exit_state)
		return 0;
	struct thread_record record = {
		.id = thread_id(address_of(task)),
		.task = address_of(task),
		.started = more->start_time,
		.running = scheduled(task)->se.sum_exec_runtime,
		.rested = time_since_arrival(task),
		.cgroup = task_cgroup_id(settings, task),
		.process = task->tgid,
		.pid = task_pid(settings, task),
		.tid = task_tid(settings, task),
		.cpu = bpf_core_field_exists(more->wake_cpu) ? more->wake_cpu : 0,
		.is_target = !settings->target_kinds || matches_targets(task),
	};

	bpf_core_read_str(record.comm, COMM_BYTES, &task->comm);
	bpf_core_read_str(record.process_comm, COMM_BYTES, &task->group_leader->comm);
	bpf_seq_write(ctx->meta->seq, &record, sizeof(record));
	return 0;
}
