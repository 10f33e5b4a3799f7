/* Tells whether a NAPI thread polls without pause, which its CPU time cannot tell from receiving. */
#include "base.h"

/* In an enum that has no name to look it up by. Kernels without the feature leave the bit clear. */
#define NAPI_THREADED_BUSY_POLL (1 << 11)

struct task_struct {
	void *worker_private;
} KERNEL_TYPE;
struct kthread {
	void *data;
} KERNEL_TYPE;
struct napi_struct {
	unsigned long state;
} KERNEL_TYPE;

extern struct task_struct *bpf_task_from_pid(s32 pid) __ksym;
extern void bpf_task_release(struct task_struct *task) __ksym;

SEC("syscall")
int is_spinning(s32 *pid)
{
	struct task_struct *task = bpf_task_from_pid(*pid);

	if (!task)
		return false;
	struct kthread *thread = BPF_CORE_READ(task, worker_private);
	struct napi_struct *napi = BPF_CORE_READ(thread, data);

	bpf_task_release(task);
	return !!(BPF_CORE_READ(napi, state) & NAPI_THREADED_BUSY_POLL);
}
