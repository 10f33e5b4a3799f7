/* The ring that stacks are sent to, and the records that go ahead of a stack. */
#pragma once

#include "task.h"

#define ATTACHMENT_WORDS 256
#define ATTACHMENT_BYTES (ATTACHMENT_WORDS * sizeof(u64))

/*
 * A piece of what only some stacks have. Since the verifier has to know a record's size, what varies
 * much in size goes in as many of these as it takes. User space tells them from stacks by their size.
 */
struct attachment {
	/* The `token` of the stack that is to follow. */
	u64 token;
	u64 used_words;
	/* Where in the user stack the words lie; 0 if they are a runtime's frames. */
	u64 address;
	/* The last few are room to work in. */
	u64 words[ATTACHMENT_WORDS + 8];
};

struct stack_ring {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, PAGE_BYTES);
};

/*
 * Holds one ring, which a reload can replace by one of another size. The sampler has copies of its
 * own of this map and the next, so that other stacks never crowd out samples.
 */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, u32);
	__array(values, struct stack_ring);
} shared_ring SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, u64);
} shared_ring_lost SEC(".maps");

static __always_inline void *get_ring(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&shared_ring, &zero);
}

/* Whether more than `used` in `parts` of the ring is in use. */
static __always_inline bool ring_is_fuller_than(void *ring, u64 used, u64 parts)
{
	return bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) * parts > bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) * used;
}

static __always_inline bool may_be_user_pointer(u64 address)
{
	return address >= 16 * PAGE_BYTES && !(address >> USER_ADDRESS_BITS) && !(address & 7);
}

static __always_inline struct attachment *reserve_attachment(u64 token, u64 address)
{
	void *ring = get_ring();
	struct attachment *attachment = ring ? bpf_ringbuf_reserve(ring, sizeof(*attachment), 0) : NULL;

	if (attachment) {
		attachment->token = token;
		attachment->address = address;
		attachment->used_words = 0;
	}
	return attachment;
}
