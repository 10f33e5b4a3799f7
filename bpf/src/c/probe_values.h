/* Reads the arguments, results and fields by which a probe is split, and by which a span is joined. */
#pragma once

#include "base.h"

#define MAX_ARGUMENTS 3
#define MAX_POINTERS 6
#define VALUE_WORDS 3
#define MAX_ERRNO 4095

enum argument_trait {
	/* Without it, the value is read elsewhere or not at all. */
	ARGUMENT_IS_READ = 1,
	/* The pointers lead into the running process. */
	ARGUMENT_IN_USER = 2,
	/* The first two offsets are the value itself. */
	ARGUMENT_CONSTANT = 4,
	/* Text, placed in a trace record by the word at the first offset. */
	ARGUMENT_DATA_LOC = 8,
	ARGUMENT_SIGNED = 16,
	/* Any pointer that is neither null nor an error reads as 1. */
	ARGUMENT_OUTCOME = 32,
	/* All ones read as 0: a flush has sector 0 when it is issued, and none when it completes. */
	ARGUMENT_SECTOR = 64,
};

/* The way from a program's context to a value. */
struct argument {
	/* An offset into the context, then one to add after following each pointer. */
	s32 offsets[MAX_POINTERS + 1];
	u32 pointers;
	/* The bytes of a number or an address; 0 for text. */
	u32 bytes;
	/* The shifts that cut a bit field out of the number. */
	u32 left_shift;
	u32 right_shift;
	u32 traits;
};

/* What is read as a call begins, as it ends, and at either point of a span to find the other. */
enum moment { MOMENT_START, MOMENT_END, MOMENT_JOIN, MOMENTS };

struct reading {
	struct argument arguments[MOMENTS][MAX_ARGUMENTS];
};

struct value {
	u64 words[VALUE_WORDS];
};

struct argument_values {
	struct value values[MAX_ARGUMENTS];
	/* A bit for each value that was read. */
	u64 known;
};

/* A site's cookie has its index. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct reading);
} readings SEC(".maps");

static __always_inline long read_memory(void *to, u32 bytes, u64 from, bool in_user)
{
	return in_user ? bpf_probe_read_user(to, bytes, (void *)from) : bpf_probe_read_kernel(to, bytes, (void *)from);
}

static __always_inline u64 as_number(u64 word, const struct argument *path)
{
	word <<= path->left_shift & 63;
	word = path->traits & ARGUMENT_SIGNED ? (s64)word >> (path->right_shift & 63) : word >> (path->right_shift & 63);
	if ((path->traits & ARGUMENT_OUTCOME) && word && word < (u64)-MAX_ERRNO)
		return 1;
	return (path->traits & ARGUMENT_SECTOR) && word == ~0ULL ? 0 : word;
}

/* Returns whether it could be read. */
__noinline int read_argument(struct value *out, const struct argument *path, u64 context)
{
	if (!out || !path || !(path->traits & ARGUMENT_IS_READ))
		return false;
	u64 address = context + path->offsets[0], bytes = path->bytes;
	bool in_user = false;
	u16 place = 0;

	if (path->traits & ARGUMENT_CONSTANT) {
		address = (u32)path->offsets[0] | (u64)path->offsets[1] << 32;
		if (!bytes)
			return bpf_probe_read_user_str(out, sizeof(*out), (void *)address) >= 0;
		out->words[0] = as_number(address, path);
		return true;
	}
	if (path->traits & ARGUMENT_DATA_LOC) {
		bpf_probe_read_kernel(&place, sizeof(place), (void *)address);
		address = context + place;
	}
	for (u32 i = 0; i < MAX_POINTERS && i < path->pointers; i++) {
		if (read_memory(&address, sizeof(address), address, in_user))
			return false;
		address += path->offsets[i + 1];
		in_user = path->traits & ARGUMENT_IN_USER;
	}
	if (!bytes)
		return (in_user ? bpf_probe_read_user_str(out, sizeof(*out), (void *)address) :
				  bpf_probe_read_kernel_str(out, sizeof(*out), (void *)address)) >= 0;
	barrier_var(bytes);
	if (bytes > sizeof(*out) || read_memory(out, bytes, address, in_user))
		return false;
	out->words[0] = as_number(out->words[0], path);
	return true;
}

/* Adds the values of one moment to `out`, where they must still be zero. */
__noinline int read_arguments(struct argument_values *out, u32 index, u32 moment, u64 context)
{
	struct reading *reading = bpf_map_lookup_elem(&readings, &index);

	if (!out || !reading || moment >= MOMENTS)
		return 0;
	for (u32 i = 0; i < MAX_ARGUMENTS; i++)
		out->known |= (read_argument(&out->values[i], &reading->arguments[moment][i], context) & 1) << i;
	return 0;
}
