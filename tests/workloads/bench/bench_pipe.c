// Two threads on one CPU pass a byte back and forth through pipes. For each line of input they do so for two
// seconds, and print the nanoseconds a context switch: the first percentile of the chunks.
// build bench_pipe: gcc -Wall -Werror -O2 -D_GNU_SOURCE -pthread -o $OUT $SRC
#include <pthread.h>
#include <unistd.h>

#include "timed_loop.h"

#define MAX_CHUNKS (1 << 18)

static int there[2], back[2];

static void *echo(void *unused)
{
	for (char byte; read(there[0], &byte, 1) == 1;)
		checked(write(back[1], &byte, 1), "write");
	return NULL;
}

static double switch_time(void)
{
	double start = now_ns();
	char byte = 0;

	for (int i = 0; i < CHUNK; i++) {
		checked(write(there[1], &byte, 1), "write");
		checked(read(back[0], &byte, 1), "read");
	}
	return (now_ns() - start) / CHUNK / 2;
}

int main(void)
{
	static double chunks[MAX_CHUNKS];
	pthread_t partner;

	stay_on_this_cpu();
	checked(pipe(there) | pipe(back), "pipe");
	pthread_create(&partner, NULL, echo, NULL);
	setlinebuf(stdout);
	for (int round = 0; getchar() == '\n'; round++) {
		int done = 0;

		for (double end = now_ns() + 2e9; now_ns() < end && done < MAX_CHUNKS;)
			chunks[done++] = switch_time();
		printf("%.1f in round %d.\n", quantile(chunks, done, 0.01), round);
	}
	return 0;
}
