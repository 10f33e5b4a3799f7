/*
 * Copies a few words for each frame of a language runtime. Nothing here knows any runtime: user space
 * gives each executable a recipe, a short list of loads that is run once for every frame. recipe.rs
 * writes recipes, and has the twin of `run_steps`.
 */
#pragma once

#include "news.h"
#include "ring.h"

#define RECIPE_STEPS 16
#define MAX_RECIPES 256
#define KEPT_WORDS 8
#define MAX_FRAME_ATTACHMENTS 32

enum recipe_word { WORD_FRAME, WORD_IDENTITY, WORD_LIMIT = 14, WORD_NEXT };
enum recipe_action { RECIPE_END, RECIPE_LOAD, RECIPE_ADD, RECIPE_AND };
enum recipe_base { BASE_ZERO, BASE_THREAD_POINTER, BASE_CODE_START, BASE_FRAME_POINTER };

struct recipe_step {
	s16 operand;
	u8 action;
	u8 to;
	u8 from;
	/* The bytes of a load, or the factor of an addition. */
	u8 size;
	/* The step is left out if this word is zero. */
	u16 when;
};

struct recipe_steps {
	struct recipe_step all[RECIPE_STEPS];
};

struct recipe {
	u64 id;
	/* Added up, they are the `frame` from which `start` finds the innermost one. */
	u64 base;
	u64 offset;
	struct recipe_steps start;
	struct recipe_steps each;
};

struct recipe_key {
	u64 executable;
	/* 0 for a recipe that serves all processes of the executable. */
	u64 stack_start;
};

struct step_words {
	u64 all[2 * KEPT_WORDS];
};

struct frame_walk {
	u64 token;
	u64 recipe;
	/* The frame that is to be copied next; 0 at the end. */
	u64 next;
	u64 limit;
	u32 has_started;
	u32 has_news;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_RECIPES);
	__type(key, struct recipe_key);
	__type(value, struct recipe);
} shared_recipes SEC(".maps");

/* Each container has a device number of its own for the files of an image, so that is left out. */
static __always_inline struct recipe_key recipe_key_of(struct task_struct *task)
{
	struct inode *inode = task->mm->exe_file->f_inode;

	return (struct recipe_key){ (u64)inode->i_size << 32 ^ (u32)inode->i_ino, task->mm->start_stack };
}

__noinline int run_step(struct step_words *words, const struct recipe_step *step)
{
	if (!words || !step)
		return 0;
	u64 from = words->all[step->from & 15], *to = &words->all[step->to & 15], value = 0;
	u64 size = ((step->size - 1) & 7) + 1, address = from + step->operand;

	if (!words->all[step->when & 15])
		return 0;
	if (step->action == RECIPE_ADD) {
		*to += from * step->size + step->operand;
	} else if (step->action == RECIPE_AND) {
		*to = from & step->operand;
	} else {
		/* A read that faults is slow. A value that lacks a pointer's tag gives a crooked address. */
		if (may_be_user_pointer(address & ~7ULL) && !(address & (size - 1)))
			bpf_probe_read_user(&value, size, (void *)address);
		*to = *to * MIXER + value;
	}
	return 0;
}

/* Fills in the words of the next frame, and moves on. */
__noinline int run_steps(struct step_words *words, const struct recipe *recipe, struct frame_walk *walk)
{
	struct seen *seen = get_seen();

	if (!words || !recipe || !walk || !seen)
		return 0;
	const struct recipe_steps *steps = walk->has_started ? &recipe->each : &recipe->start;

	*words = (struct step_words){ { walk->next } };
	for (int i = 0; i < RECIPE_STEPS && steps->all[i].action != RECIPE_END; i++)
		run_step(words, &steps->all[i]);
	if (!walk->has_started)
		walk->limit = words->all[WORD_LIMIT] - 1;
	walk->has_started = true;
	walk->next = words->all[WORD_NEXT];
	if (walk->next > walk->limit || !may_be_user_pointer(walk->next))
		walk->next = 0;
	walk->has_news |= code_is_new(seen, words->all[WORD_IDENTITY]);
	return 0;
}

/* Returns whether there is more to attach, and room for it. */
__noinline int attach_some_frames(const struct recipe *recipe, struct frame_walk *walk)
{
	struct attachment *attachment = walk ? reserve_attachment(walk->token, 0) : NULL;

	if (!attachment)
		return false;
	for (u32 used = 0; used < ATTACHMENT_WORDS && walk->next; used += KEPT_WORDS) {
		run_steps((struct step_words *)&attachment->words[used], recipe, walk);
		attachment->used_words += KEPT_WORDS;
	}
	bpf_ringbuf_submit(attachment, BPF_RB_NO_WAKEUP);
	return walk->next != 0;
}

static __noinline u64 base_address(u64 base)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct pt_regs *user = (struct pt_regs *)bpf_task_pt_regs(task);

	switch (base) {
	case BASE_THREAD_POINTER:
		return thread_pointer(task);
	case BASE_CODE_START:
		return task->mm->start_code;
	case BASE_FRAME_POINTER:
		return regs_frame_pointer(user);
	}
	return 0;
}

static __always_inline struct recipe *recipe_for(struct recipe_key key)
{
	struct recipe *own = bpf_map_lookup_elem(&shared_recipes, &key);

	key.stack_start = 0;
	return own ?: bpf_map_lookup_elem(&shared_recipes, &key);
}

/* Follows the running task's recipe, if it has one. */
__noinline int attach_runtime_frames(struct frame_walk *walk)
{
	struct recipe_key key = recipe_key_of(bpf_get_current_task_btf());
	struct recipe *recipe = recipe_for(key);
	struct seen *seen = get_seen();

	if (!walk || !seen)
		return 0;
	if (recipe) {
		walk->recipe = recipe->id;
		walk->next = base_address(recipe->base) + recipe->offset;
		for (int i = 0; i < MAX_FRAME_ATTACHMENTS && attach_some_frames(recipe, walk); i++)
			;
	} else {
		walk->has_news = program_is_new(seen, key.executable);
	}
	if (walk->has_news)
		walk->has_news = may_wake(&seen->next_for_code, CODE_WAKEUP_NS);
	return 0;
}
