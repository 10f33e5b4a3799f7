/* Reads what the kernel has accounted to each thread. Only `tasks` attaches the two hooks. */
#include "scheduler.h"

struct task_delay_info {
	u64 blkio_delay;
	u64 swapin_delay;
	u64 freepages_delay;
	u64 thrashing_delay;
} KERNEL_TYPE;
struct task_io_accounting {
	u64 read_bytes;
	u64 write_bytes;
} KERNEL_TYPE;
struct task_struct___accounts {
	u64 start_time;
	struct task_delay_info *delays;
	struct task_io_accounting ioac;
} KERNEL_TYPE;

enum stage { STAGE_ALIVE, STAGE_EXITING, STAGE_FREED };

struct account {
	/* With `started`, it tells the thread from all others. */
	u32 thread;
	u32 stage;
	u64 started;
	/* These three are 0 once the thread is freed. */
	u64 cgroup;
	u8 comm[COMM_BYTES];
	u32 pid;
	u32 has_delays;
	u64 cpu;
	u64 runqueue;
	u64 io_wait;
	u64 memory_wait;
	u64 read_bytes;
	u64 write_bytes;
};

/* These put the types in the skeleton. */
struct account *account_type;
enum stage stage_type;

u64 ring_full;

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, PAGE_BYTES);
} exits SEC(".maps");

static __always_inline void read_counters(struct account *account, struct task_struct *task)
{
	struct task_struct___accounts *fields = (void *)task;

	account->thread = task->pid;
	account->started = fields->start_time;
	account->cpu = scheduled(task)->se.sum_exec_runtime;
	account->runqueue = run_delay(task);
	if (bpf_core_field_exists(fields->delays) && fields->delays) {
		account->has_delays = true;
		account->io_wait = fields->delays->blkio_delay;
		account->memory_wait =
			fields->delays->swapin_delay + fields->delays->freepages_delay + fields->delays->thrashing_delay;
	}
	if (bpf_core_field_exists(fields->ioac.read_bytes)) {
		account->read_bytes = fields->ioac.read_bytes;
		account->write_bytes = fields->ioac.write_bytes;
	}
}

/* False if the task is no target. */
static __always_inline bool read_account(struct account *account, struct task_struct *task)
{
	struct settings *settings = get_settings();

	if (!settings || (settings->target_kinds && !matches_targets(task)))
		return false;
	account->cgroup = task_cgroup_id(settings, task);
	account->pid = task_pid(settings, task);
	bpf_core_read_str(account->comm, COMM_BYTES, &task->group_leader->comm);
	read_counters(account, task);
	return true;
}

SEC("iter/task")
int list_threads(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	struct account account = { .stage = STAGE_ALIVE };

	if (task && read_account(&account, task))
		bpf_seq_write(ctx->meta->seq, &account, sizeof(account));
	return 0;
}

static __always_inline void send(struct account *account)
{
	if (bpf_ringbuf_output(&exits, account, sizeof(*account), BPF_RB_NO_WAKEUP))
		__sync_fetch_and_add(&ring_full, 1);
}

SEC("tp_btf/sched_process_exit")
int thread_exits(u64 *ctx)
{
	struct account account = { .stage = STAGE_EXITING };

	if (read_account(&account, (void *)ctx[0]))
		send(&account);
	return 0;
}

/* Only now is the CPU time complete: at the exit, it lacks all since the last tick. */
SEC("tp_btf/sched_process_free")
int thread_is_freed(u64 *ctx)
{
	struct account account = { .stage = STAGE_FREED };

	read_counters(&account, (void *)ctx[0]);
	send(&account);
	return 0;
}
