/* The kernel threads that poll for packets in place of the NET_RX softirq. */
#pragma once

#include "task.h"

#define PF_KTHREAD 0x00200000

/* `host/napi_threads.rs` knows them by the same names. */
static __always_inline bool is_napi_thread(struct task_struct *task)
{
	const char *name = task->comm;

	if (!(task->flags & PF_KTHREAD))
		return false;
	if (name[0] == 'b' && name[7] == '_')
		name += sizeof("backlog_") - 1;
	return name[0] == 'n' && name[1] == 'a' && name[2] == 'p' && name[3] == 'i' && name[4] == '/';
}
