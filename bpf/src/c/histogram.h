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

/* The most nanoseconds that each bucket holds; user space sets it to `histogram::bounds()`. */
const volatile s64 bucket_bounds[256];

/* A binary search without branches. `nanoseconds` must be below 2^63. */
static __always_inline u64 histogram_bucket(u64 nanoseconds)
{
	u64 bucket = 0;

#pragma unroll
	for (u64 step = 128; step; step /= 2) {
		u64 beyond = (u64)(bucket_bounds[bucket + step - 1] - (s64)nanoseconds) >> 63;

		barrier_var(beyond);
		bucket += beyond * step;
	}
	return bucket;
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
	if (bucket >= HISTOGRAM_BUCKETS)
		return;
	add_to(&histogram->counts[bucket], weight, exclusive);
	add_to(&histogram->nanoseconds, nanoseconds * weight, exclusive);
	if (nanoseconds > histogram->longest)
		histogram->longest = nanoseconds;
}
