// Runs the UDP loop flat out, and prints the nanoseconds a packet: the mean, and the first percentile
// of the chunks. bench_udp receive|drop MILLISECONDS
// build bench_udp: gcc -Wall -Werror -O2 -D_GNU_SOURCE -o $OUT $SRC
#include "udp_loop.h"

#define MAX_CHUNKS (1 << 18)

int main(int count, char **arguments)
{
	static double chunks[MAX_CHUNKS];
	int done = 0;

	open_loop(arguments[1]);
	double start = now_ns(), end = start + atof(arguments[2]) * 1e6;

	while (now_ns() < end && done < MAX_CHUNKS)
		chunks[done++] = send_chunk();
	double mean = (now_ns() - start) / done / CHUNK;

	printf("%.1f %.1f\n", mean, quantile(chunks, done, 0.01));
	return 0;
}
