// Sends UDP over the loopback as fast as it can, pinned to one CPU, and prints the nanoseconds a
// packet: the mean, and the first percentile of the chunks. bench_udp receive|drop MILLISECONDS
// build bench_udp: gcc -Wall -Werror -O2 -D_GNU_SOURCE -o $OUT $SRC
#include <arpa/inet.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// Short enough to fit between a shared machine's disturbances.
#define CHUNK 64
#define MAX_CHUNKS (1 << 18)

static double chunks[MAX_CHUNKS];

static int ascending(const void *one, const void *other)
{
	return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

static double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **arguments)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	socklen_t length = sizeof(address);
	int receiver = socket(AF_INET, SOCK_DGRAM, 0), sender = socket(AF_INET, SOCK_DGRAM, 0);
	// A receiver that does not read drops every packet once its buffer is full.
	int reads = arguments[1][0] == 'r';
	char packet[32] = "";
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus) || bind(receiver, (void *)&address, length) ||
	    getsockname(receiver, (void *)&address, &length) || connect(sender, (void *)&address, length)) {
		perror("bench_udp");
		return 1;
	}
	double start = now_ns(), last = start, end = start + atof(arguments[2]) * 1e6;
	int done = 0;

	for (; last < end && done < MAX_CHUNKS; done++) {
		for (int i = 0; i < CHUNK; i++) {
			send(sender, packet, sizeof(packet), 0);
			if (reads)
				recv(receiver, packet, sizeof(packet), 0);
		}
		double now = now_ns();

		chunks[done] = now - last;
		last = now;
	}
	qsort(chunks, done, sizeof(*chunks), ascending);
	printf("%.1f %.1f\n", (last - start) / done / CHUNK, chunks[done / 100] / CHUNK);
	return 0;
}
