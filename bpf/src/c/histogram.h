/* Durations in the buckets of a Prometheus native histogram. `probe/histogram.rs` reads them. */
#pragma once

#include "base.h"

#define HISTOGRAM_BUCKETS 254

/* The value of a BPF_F_MMAPABLE array: 2 KiB, so that no two share a cache line. */
struct histogram {
	u64 nanoseconds;
	u64 longest;
	u64 counts[HISTOGRAM_BUCKETS];
};

#define GUESS_SCALES 9
#define GUESS_BITS 8
#define BITS_A_SCALE 4

/* The most nanoseconds that each bucket holds; user space sets it to `histogram::bounds()`. */
const volatile s64 bucket_bounds[256];
/* At each scale, the bucket of the least duration with these top bits; from `histogram::guesses()`. */
const volatile u8 bucket_guesses[GUESS_SCALES << GUESS_BITS];

/* 1 or 0, without a branch. */
static __always_inline u64 exceeds(s64 value, s64 limit)
{
	u64 difference = limit - value;

	barrier_var(difference);
	return difference >> 63;
}

/*
 * `nanoseconds` must be below 2^63. The durations that share a guess differ by a sixteenth at most,
 * and a bucket is an eleventh wide, so the guess is right or one too low.
 */
static __always_inline u64 histogram_bucket(u64 nanoseconds)
{
	u64 top = nanoseconds, scale = 0;

	/* Most durations are below 65 us, and get here without a branch that depends on them. */
	if (unlikely(top >> (GUESS_BITS + 2 * BITS_A_SCALE))) {
		if (top >> (GUESS_BITS + (GUESS_SCALES - 1) * BITS_A_SCALE))
			return HISTOGRAM_BUCKETS - 1;
		scale = 3 + 3 * exceeds(top, (1LL << (GUESS_BITS + 5 * BITS_A_SCALE)) - 1);
		top >>= scale * BITS_A_SCALE;
	}
	scale += exceeds(top, (1 << GUESS_BITS) - 1) + exceeds(top, (1 << (GUESS_BITS + BITS_A_SCALE)) - 1);

	u64 index = scale << GUESS_BITS | (u8)(nanoseconds >> (scale * BITS_A_SCALE));

	/* It never is, but the verifiers of Linux 6.1 and 6.12 lose the bounds in the OR. */
	barrier_var(index);
	if (unlikely(index >= sizeof(bucket_guesses)))
		return HISTOGRAM_BUCKETS - 1;
	u64 guess = bucket_guesses[index];

	return guess + exceeds(nanoseconds, bucket_bounds[guess]);
}

/* `exclusive` promises that nothing else writes the counter meanwhile, which saves the atomic. */
static __always_inline void add_to(u64 *counter, u64 amount, bool exclusive)
{
	if (exclusive)
		*counter += amount;
	else
		__sync_fetch_and_add(counter, amount);
}

/* Counts a duration `weight` times. */
static __always_inline void histogram_add(struct histogram *histogram, u64 nanoseconds, u64 weight,
					  bool exclusive)
{
	u64 bucket = histogram_bucket(nanoseconds);

	barrier_var(bucket);
	if (unlikely(bucket >= HISTOGRAM_BUCKETS))
		return;
	add_to(&histogram->counts[bucket], weight, exclusive);
	add_to(&histogram->nanoseconds, nanoseconds * weight, exclusive);
	if (unlikely(nanoseconds > histogram->longest))
		histogram->longest = nanoseconds;
}
