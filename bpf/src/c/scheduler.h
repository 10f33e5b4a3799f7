/* What the scheduler knows of a task's waits. */
#pragma once

#include "task.h"

/* In task_struct.__state. */
#define TASK_UNINTERRUPTIBLE 0x2
#define TASK_STOPPED_OR_TRACED 0xc
#define TASK_DEAD 0x80
#define TASK_NOLOAD 0x400
#define TASK_FROZEN 0x8000
/* In task_struct.flags. */
#define PF_IO_WORKER 0x10
#define PF_KTHREAD 0x200000
/* A CPU quota is seen on a task's own cgroup, and on this many above it. */
#define QUOTA_ANCESTORS 3

struct rq___scheduler {
	u64 clock;
} KERNEL_TYPE;
struct cfs_rq___scheduler {
	struct rq___scheduler *rq;
	int throttle_count;
} KERNEL_TYPE;
struct sched_entity___scheduler {
	u64 sum_exec_runtime;
	struct cfs_rq___scheduler *cfs_rq;
} KERNEL_TYPE;
struct cfs_bandwidth {
	u64 throttled_time;
} KERNEL_TYPE;
struct task_group {
	struct task_group *parent;
	struct cfs_bandwidth cfs_bandwidth;
} KERNEL_TYPE;
struct sched_info {
	u64 run_delay;
	u64 last_arrival;
	u64 last_queued;
} KERNEL_TYPE;
struct task_struct___scheduler {
	unsigned int __state;
	int on_cpu;
	int exit_state;
	unsigned int in_iowait : 1;
	unsigned int frozen : 1;
	struct sched_entity___scheduler se;
	struct sched_info sched_info;
	struct task_group *sched_task_group;
} KERNEL_TYPE;

static __always_inline struct task_struct___scheduler *scheduled(struct task_struct *task)
{
	return (void *)task;
}

/* The clock of `sched_info`, as of this CPU's last tick or switch; 0 if it cannot be read. */
static __always_inline u64 scheduler_clock(void)
{
	struct task_struct___scheduler *task = scheduled(bpf_get_current_task_btf());

	return bpf_core_field_exists(task->se.cfs_rq) ? BPF_CORE_READ(task, se.cfs_rq, rq, clock) : 0;
}

/* The nanoseconds of the waits for a CPU that a task has finished. */
static __always_inline u64 finished_run_delay(struct task_struct *task)
{
	return bpf_core_field_exists(scheduled(task)->sched_info.run_delay) ? scheduled(task)->sched_info.run_delay : 0;
}

/* The same, with the wait that it is in. */
static __always_inline u64 run_delay(struct task_struct *task)
{
	if (!bpf_core_field_exists(scheduled(task)->sched_info.run_delay))
		return 0;
	u64 queued = scheduled(task)->sched_info.last_queued;
	s64 waited = queued ? scheduler_clock() - queued : 0;

	return finished_run_delay(task) + (waited > 0 ? waited : 0);
}

/* About how long ago a task was last given a CPU. */
static __always_inline u64 time_since_arrival(struct task_struct *task)
{
	if (!bpf_core_field_exists(scheduled(task)->sched_info.run_delay))
		return 0;
	s64 passed = scheduler_clock() - scheduled(task)->sched_info.last_arrival;

	return passed > 0 ? passed : 0;
}

/* Grows when a throttling of the task's cgroup ends, by its length on each CPU. */
static __always_inline u64 throttled_time(struct task_struct *task)
{
	u64 sum = 0;

	if (!bpf_core_field_exists(struct cfs_bandwidth, throttled_time))
		return 0;
	struct task_group *group = scheduled(task)->sched_task_group;

	for (int level = 0; level <= QUOTA_ANCESTORS && group->parent; level++) {
		sum += group->cfs_bandwidth.throttled_time;
		group = group->parent;
	}
	return sum;
}

static __always_inline bool is_throttled(struct task_struct *task)
{
	return bpf_core_field_exists(struct cfs_rq___scheduler, throttle_count) &&
	       BPF_CORE_READ(scheduled(task), se.cfs_rq, throttle_count);
}
