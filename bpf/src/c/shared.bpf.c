/* Holds the maps that all programs share, makes the children of target processes targets, and lists the targets. */
#include "probe_nesting.h"
#include "stack.h"

/* These put the record types in the skeleton, from which user space takes their layout. */
struct stack_record stack_record_type;
struct frame_chain frame_chain_type;
struct attachment attachment_type;
enum stack_flag stack_flag_type;
enum recipe_action recipe_action_type;
enum recipe_base recipe_base_type;
enum target_kind target_kind_type;

/* Children that did not fit among the targets. */
u64 targets_lost;

SEC("tp_btf/sched_process_fork")
int adopt_child(u64 *ctx)
{
	struct task_struct *parent = (void *)ctx[0], *child = (void *)ctx[1];
	struct settings *settings = get_settings();
	void *targets = get_targets();
	u8 listed = 1;

	if (!settings || !targets || child->tgid == parent->tgid)
		return 0;
	struct target_key key = { TARGET_PID, { task_pid(settings, child) } };

	/* A PID stays listed while its process exits, and is struck off when it is used again. */
	if (!is_listed(TARGET_PID, task_pid(settings, parent), 0))
		bpf_map_delete_elem(targets, &key);
	else if (bpf_map_update_elem(targets, &key, &listed, BPF_ANY))
		__sync_fetch_and_add(&targets_lost, 1);
	return 0;
}

/* Used only by the one thread that reads the list. */
struct stack_record introduction;

/* Introduces each target thread whose program has no recipe. */
SEC("iter/task")
int introduce_targets(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;
	struct settings *settings = get_settings();

	if (!task || !settings || !task->mm || !matches_targets(task) || recipe_for(recipe_key_of(task)))
		return 0;
	introduction.cause.source = INTRODUCTION;
	introduction.flags = STACK_HAS_USER;
	describe_task(&introduction, task, settings);
	bpf_seq_write(ctx->meta->seq, &introduction, sizeof(introduction));
	return 0;
}
