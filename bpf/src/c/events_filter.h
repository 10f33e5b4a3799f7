/* Reads the fields of a trace record, and runs a compiled `where` expression on them. */
#pragma once

#include "task.h"

#define MAX_TESTS 16
#define MAX_KEYS 4
#define KEY_BYTES 48
#define CHUNK_BYTES 32
#define MAX_TEXT_BYTES 256
#define ACCEPT 0xff

enum field_kind {
	FIELD_UNSIGNED,
	FIELD_SIGNED,
	FIELD_CPU,
	FIELD_TID,
	FIELD_CGROUP,
	/* An array in the record, and what a pointer into the running process leads to. */
	FIELD_BYTES,
	FIELD_USER_BYTES,
	/* The rest are text. */
	FIELD_COMM,
	FIELD_CHARS,
	FIELD_DATA_LOC,
	FIELD_REL_LOC,
	FIELD_KERNEL_STRING,
	FIELD_USER_STRING,
};

enum operation { OP_EQUAL, OP_LESS, OP_GREATER, OP_ANY_BIT, OP_GLOB };

struct field {
	u16 kind;
	u16 offset;
	u32 size;
};

struct test {
	struct field field;
	/* A number, or the index of a glob. */
	u64 value;
	u32 operation;
	/* The next test, which lies further on; or ACCEPT; or anything else to reject. */
	u16 if_true;
	u16 if_false;
};

/* What is read from one event. */
struct rule {
	struct test tests[MAX_TESTS];
	struct field keys[MAX_KEYS];
};

/* An automaton whose state has bit n set if the text so far matches the first n items. */
struct glob {
	/* By byte: the items that accept it. */
	u64 advance[256];
	/* The states at a `*`, which any byte leaves set. */
	u64 stay;
	u64 accept;
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct rule);
} rules SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct glob);
} globs SEC(".maps");

struct text {
	u64 address;
	/* It ends after this many bytes, or at a NUL. */
	u32 limit;
	u32 in_user_memory;
	u64 glob_state;
};

static __always_inline u64 read_number(const struct field *field, u64 record)
{
	u32 size = ((field->size - 1) & 7) + 1;
	u32 unused_bits = 64 - size * 8;
	u64 value = 0;

	if (field->kind == FIELD_CPU)
		return bpf_get_smp_processor_id();
	if (field->kind == FIELD_TID)
		return (u32)bpf_get_current_pid_tgid();
	bpf_probe_read_kernel(&value, size, (void *)(record + field->offset));
	return field->kind == FIELD_SIGNED ? (s64)(value << unused_bits) >> unused_bits : value;
}

/* Returns false if the field is not text. */
__noinline int locate_text(struct text *text, const struct field *field, u64 record)
{
	if (!text || !field || field->kind < FIELD_COMM)
		return false;
	u64 at = record + field->offset;

	if (field->kind == FIELD_COMM) {
		text->address = bpf_get_current_task() + bpf_core_field_offset(struct task_struct, comm);
		text->limit = COMM_BYTES;
	} else if (field->kind == FIELD_CHARS) {
		text->address = at;
		text->limit = field->size ?: MAX_TEXT_BYTES;
	} else if (field->kind == FIELD_DATA_LOC || field->kind == FIELD_REL_LOC) {
		u32 place = read_number(field, record);

		text->address = (field->kind == FIELD_REL_LOC ? at + sizeof(place) : record) + (u16)place;
		text->limit = place >> 16;
	} else {
		text->address = read_number(field, record);
		text->limit = MAX_TEXT_BYTES;
		text->in_user_memory = field->kind == FIELD_USER_STRING;
	}
	return true;
}

static __always_inline long read_text(char *buffer, u32 bytes, const struct text *text)
{
	if (text->in_user_memory)
		return bpf_probe_read_user_str(buffer, bytes, (void *)text->address);
	return bpf_probe_read_kernel_str(buffer, bytes, (void *)text->address);
}

/* Feeds the next bytes to the automaton. Returns whether there are more. */
__noinline int advance_glob(struct text *text, u32 index)
{
	struct glob *glob = bpf_map_lookup_elem(&globs, &index);
	char chunk[CHUNK_BYTES + 1] = {};

	if (!text || !glob)
		return false;
	if (read_text(chunk, sizeof(chunk), text) < 0) {
		text->glob_state = 0;
		return false;
	}
	for (u32 at = 0; at < CHUNK_BYTES; at++) {
		u8 byte = chunk[at];

		if (!byte || !text->limit)
			return false;
		text->limit--;
		text->glob_state = (text->glob_state & glob->advance[byte]) << 1 |
				   (text->glob_state & glob->stay);
	}
	text->address += CHUNK_BYTES;
	return text->glob_state != 0;
}

static __always_inline bool text_matches(const struct test *test, u64 record)
{
	u32 index = test->value;
	struct glob *glob = bpf_map_lookup_elem(&globs, &index);
	struct text text = { .glob_state = 1 };

	if (!glob || !locate_text(&text, &test->field, record))
		return false;
	for (u32 chunk = 0; chunk < MAX_TEXT_BYTES / CHUNK_BYTES; chunk++)
		if (!advance_glob(&text, index))
			break;
	return text.glob_state & glob->accept;
}

__noinline int test_holds(const struct test *test, u64 record)
{
	if (!test)
		return false;
	if (test->operation == OP_GLOB)
		return text_matches(test, record);
	u64 value = read_number(&test->field, record);
	/* With the top bit flipped, signed numbers sort as unsigned ones do. */
	u64 flip = (u64)(test->field.kind == FIELD_SIGNED) << 63;

	switch (test->operation) {
	case OP_EQUAL:
		return value == test->value;
	case OP_LESS:
		return (value ^ flip) < (test->value ^ flip);
	case OP_GREATER:
		return (value ^ flip) > (test->value ^ flip);
	default:
		return (value & test->value) != 0;
	}
}

__noinline int passes_filter(u32 event, u64 record)
{
	struct rule *rule = bpf_map_lookup_elem(&rules, &event);
	u32 next = 0;

	if (!rule)
		return false;
	for (u32 step = 0; step < MAX_TESTS && next < MAX_TESTS; step++) {
		barrier_var(next);
		struct test *test = &rule->tests[next % MAX_TESTS];

		next = test_holds(test, record) ? test->if_true : test->if_false;
	}
	return next == ACCEPT;
}
