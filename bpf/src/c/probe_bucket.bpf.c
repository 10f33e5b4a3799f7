/* Lets tests run the bucket function in the kernel. */
#include "histogram.h"

SEC("raw_tp")
int bucket_of(u64 *ctx)
{
	return histogram_bucket(ctx[0]);
}
