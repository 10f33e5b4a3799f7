/* Tells the time that a task ran from the time that has passed. */
#pragma once

#include "base.h"

struct sched_entity___clock {
	u64 exec_start;
	u64 sum_exec_runtime;
	u64 nr_migrations;
} KERNEL_TYPE;
struct task_struct___clock {
	int pid;
	struct sched_entity___clock se;
} KERNEL_TYPE;

/* The same for as long as the running task stays on one CPU, whether or not it is preempted there. */
static __always_inline u64 current_stay(void)
{
	struct task_struct___clock *task = (void *)bpf_get_current_task_btf();

	return (u64)task->pid << 32 | (u32)task->se.nr_migrations;
}

/*
 * Grows by the time that the running task spends off its CPU. While it runs, the scheduler advances
 * both fields alike; when it is switched in, only the first.
 */
static __always_inline u64 time_off_cpu(void)
{
	volatile struct task_struct___clock *task = (void *)bpf_get_current_task_btf();
	u64 ran = task->se.sum_exec_runtime, clock = task->se.exec_start;

	/* A tick came between the two reads, and the next is far off. */
	if (ran != task->se.sum_exec_runtime)
		return task->se.exec_start - task->se.sum_exec_runtime;
	return clock - ran;
}
