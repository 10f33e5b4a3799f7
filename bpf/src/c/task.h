/* Who is running, in which context, and whether it is a target. */
#pragma once

#include "base.h"

#define COMM_BYTES 16
#define MAX_PID_NAMESPACE_DEPTH 8
#define MAX_CGROUP_DEPTH 12
#define MAX_CGROUP_CONTROLLERS 16

struct ns_common {
	unsigned int inum;
} KERNEL_TYPE;
struct pid_namespace {
	struct ns_common ns;
} KERNEL_TYPE;
struct upid {
	int nr;
	struct pid_namespace *ns;
} KERNEL_TYPE;
struct pid {
	unsigned int level;
	struct upid numbers[1];
} KERNEL_TYPE;
struct kernfs_node {
	u64 id;
} KERNEL_TYPE;
struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
} KERNEL_TYPE;
struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
} KERNEL_TYPE;
struct css_set {
	struct cgroup_subsys_state *subsys[1];
	struct cgroup *dfl_cgrp;
} KERNEL_TYPE;
struct inode {
	unsigned long i_ino;
	s64 i_size;
} KERNEL_TYPE;
struct file {
	struct inode *f_inode;
	void *private_data;
} KERNEL_TYPE;
struct mm_struct {
	unsigned long start_code;
	unsigned long start_stack;
	struct file *exe_file;
} KERNEL_TYPE;
struct task_struct {
	unsigned int flags;
	int pid;
	int tgid;
	unsigned int in_execve : 1;
	char comm[COMM_BYTES];
	struct task_struct *group_leader;
	struct pid *thread_pid;
	struct css_set *cgroups;
	struct mm_struct *mm;
	struct thread_struct thread;
} KERNEL_TYPE;

struct task_struct___rt {
	int softirq_disable_cnt;
} KERNEL_TYPE;

/* The context of a program that is run for each thread, and once more with none. */
struct bpf_iter_meta {
	struct seq_file *seq;
} KERNEL_TYPE;
struct bpf_iter__task {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
} KERNEL_TYPE;

enum context { CONTEXT_TASK, CONTEXT_SOFTIRQ, CONTEXT_IRQ };

enum target_kind {
	TARGET_PID = 1,
	TARGET_COMM = 2,
	/* The two cgroup kinds must each hold: one from paths, one from pod and container names. */
	TARGET_CGROUP = 4,
	TARGET_WORKLOAD = 8,
};

/* Facts about the machine and the configuration, the same for every program. */
struct settings {
	/* From a CPU's run queue to its preempt count, in bytes; 0 if unknown. */
	s64 preempt_count_from_rq;
	u32 hardirq_shift;
	/* The inode of pilotlight's PID namespace; 0 for the initial one. */
	u32 pid_namespace;
	/* The cgroup v1 controller that tells containers apart; -1 for the unified hierarchy. */
	s32 cgroup_controller;
	/* The enum target_kind bits that a task must match. */
	u32 target_kinds;
	u32 stack_bytes;
	/* Copy a user stack only when no kernel code was running. */
	u32 careful_user_reads;
	/* Whether any runtime's frames are wanted. */
	u64 follows_runtimes;
};

struct target_key {
	u64 kind;
	/* A PID; a name padded with zeros; or a cgroup id, then 1 if it is of the v1 controller. */
	u64 value[2];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct settings);
} shared_settings SEC(".maps");

struct target_set {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(struct target_key));
	__uint(value_size, 1);
};

/* Holds one set, or none, so that a reload can replace all targets at once. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, u32);
	__array(values, struct target_set);
} shared_targets SEC(".maps");

static __always_inline void *get_targets(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&shared_targets, &zero);
}

static __always_inline struct settings *get_settings(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&shared_settings, &zero);
}

static __always_inline u32 preempt_count(const struct settings *settings)
{
	return read_preempt_count(settings->preempt_count_from_rq);
}

/* On PREEMPT_RT they are, and the count of softirqs is the task's and not the CPU's. */
static __always_inline bool softirqs_are_preemptible(void)
{
	return bpf_core_field_exists(struct task_struct___rt, softirq_disable_cnt);
}

/* The context beneath `own_irqs` hard interrupts: 1 for a timer's handler, else 0. */
static __always_inline enum context context_beneath(const struct settings *settings, u32 own_irqs)
{
	u32 count = preempt_count(settings);

	if (((count >> settings->hardirq_shift) & 0xf) > own_irqs)
		return CONTEXT_IRQ;
	if (softirqs_are_preemptible())
		count = ((struct task_struct___rt *)bpf_get_current_task_btf())->softirq_disable_cnt;
	return count & 0x100 ? CONTEXT_SOFTIRQ : CONTEXT_TASK;
}

/* A thread's id as pilotlight's PID namespace sees it; 0 if it is outside. */
static __noinline __attribute__((unused)) u32 visible_tid(u32 namespace, struct task_struct *task)
{
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	u32 depth = BPF_CORE_READ(pid, level);
	char *numbers = (char *)pid + bpf_core_field_offset(struct pid, numbers);

	for (u32 level = 1; level < MAX_PID_NAMESPACE_DEPTH && level <= depth; level++) {
		struct upid *id = (void *)(numbers + level * bpf_core_type_size(struct upid));

		if (BPF_CORE_READ(id, ns, ns.inum) == namespace)
			return BPF_CORE_READ(id, nr);
	}
	return 0;
}

static __always_inline u32 task_tid(const struct settings *settings, struct task_struct *task)
{
	return settings->pid_namespace ? visible_tid(settings->pid_namespace, task) : task->pid;
}

static __always_inline u32 task_pid(const struct settings *settings, struct task_struct *task)
{
	return settings->pid_namespace ? visible_tid(settings->pid_namespace, task->group_leader) :
					 task->tgid;
}

static __always_inline struct cgroup *task_cgroup(struct task_struct *task, s32 controller)
{
	struct css_set *set = BPF_CORE_READ(task, cgroups);
	struct cgroup_subsys_state *state = NULL;

	if (controller < 0)
		return BPF_CORE_READ(set, dfl_cgrp);
	bpf_probe_read_kernel(&state, sizeof(state),
			      (char *)set + bpf_core_field_offset(struct css_set, subsys) +
				      controller * sizeof(state));
	return BPF_CORE_READ(state, cgroup);
}

/* The id that user space turns into a unit, container and pod. */
static __always_inline u64 task_cgroup_id(const struct settings *settings, struct task_struct *task)
{
	struct cgroup *cgroup = task_cgroup(task, settings->cgroup_controller);

	return BPF_CORE_READ(cgroup, kn, id);
}

static __always_inline bool is_listed(enum target_kind kind, u64 first, u64 second)
{
	struct target_key key = { kind, { first, second } };
	void *targets = get_targets();

	return targets && bpf_map_lookup_elem(targets, &key);
}

static __always_inline bool comm_is_listed(struct task_struct *task)
{
	struct target_key key = { TARGET_COMM };
	void *targets = get_targets();

	bpf_core_read_str(key.value, COMM_BYTES, &task->comm);
	return targets && bpf_map_lookup_elem(targets, &key);
}

/* Global, so that the verifier walks it once. */
__noinline int cgroup_is_listed(u32 kind, u64 address, s32 controller)
{
	struct cgroup *cgroup = (void *)address;

	for (int depth = 0; depth < MAX_CGROUP_DEPTH && cgroup; depth++) {
		if (is_listed(kind, BPF_CORE_READ(cgroup, kn, id), controller >= 0))
			return true;
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
	}
	return false;
}

static __always_inline bool is_in_listed_cgroup(struct task_struct *task, u32 kind, s32 controller)
{
	return cgroup_is_listed(kind, (u64)task_cgroup(task, controller), controller);
}

static __always_inline bool matches_targets(struct task_struct *task)
{
	struct settings *settings = get_settings();

	if (!settings)
		return false;
	u32 kinds = settings->target_kinds;
	s32 controller = settings->cgroup_controller;

	if ((kinds & TARGET_PID) && !is_listed(TARGET_PID, task_pid(settings, task), 0))
		return false;
	if ((kinds & TARGET_COMM) && !comm_is_listed(task) && !comm_is_listed(task->group_leader))
		return false;
	if ((kinds & TARGET_WORKLOAD) && !is_in_listed_cgroup(task, TARGET_WORKLOAD, controller))
		return false;
	return !(kinds & TARGET_CGROUP) || is_in_listed_cgroup(task, TARGET_CGROUP, -1) ||
	       (controller >= 0 && is_in_listed_cgroup(task, TARGET_CGROUP, controller));
}

__noinline int current_matches_targets(void)
{
	return matches_targets(bpf_get_current_task_btf());
}

/* Whether the running task passes the target filters. */
static __always_inline bool current_is_target(const struct settings *settings)
{
	return !settings->target_kinds || current_matches_targets();
}

/* The filter of probes and events: interrupt work belongs to no task, and always counts. */
static __always_inline bool work_is_wanted(const struct settings *settings)
{
	return current_is_target(settings) || context_beneath(settings, 0) != CONTEXT_TASK;
}
