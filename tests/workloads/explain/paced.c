// Sends a burst at a steady interval: paced udp|joined|tcp ADDRESS PORT BURST MICROSECONDS SECONDS
//   udp     DNS queries for a.test, whose answers it discards
//   joined  the same number of packets, which the kernel cuts from one buffer for every 50
//   tcp     connections, which it closes before the next burst
// build paced: gcc -Wall -Werror -O2 -o $OUT $SRC
#include <arpa/inet.h>
#include <linux/filter.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define JOINED 50
#define MAX_CONNECTIONS 900

static const char query[] = "\0\1\1\0\0\1\0\0\0\0\0\0\1a\4test\0\0\1\0\1";

static long long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void connect_anew(const struct sockaddr_in *to, int burst)
{
	static int open[MAX_CONNECTIONS], count;
	struct linger reset = { 1, 0 };

	while (count)
		close(open[--count]);
	while (count < burst && count < MAX_CONNECTIONS) {
		open[count] = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
		setsockopt(open[count], SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
		connect(open[count++], (const void *)to, sizeof(*to));
	}
}

int main(int argc, char **argv)
{
	if (argc != 7)
		return fputs("see the source for the arguments\n", stderr), 2;
	struct sockaddr_in to = { AF_INET, htons(atoi(argv[3])), { inet_addr(argv[2]) } };
	struct sock_filter discard = BPF_STMT(BPF_RET | BPF_K, 0);
	struct sock_fprog filter = { 1, &discard };
	int burst = atoi(argv[4]), sender = socket(AF_INET, SOCK_DGRAM, 0), size = sizeof(query) - 1;
	int each = strcmp(argv[1], "joined") ? 1 : JOINED;
	long long due = now(), end = due + atof(argv[6]) * 1e9;
	char buffer[JOINED * sizeof(query)];

	for (int i = 0; i < JOINED; i++)
		memcpy(buffer + i * size, query, size);
	setsockopt(sender, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
	// Packets that wait in a queue count against their sender's buffer.
	setsockopt(sender, SOL_SOCKET, SO_SNDBUFFORCE, &(int){ 64 << 20 }, sizeof(int));
	if (each > 1)
		setsockopt(sender, SOL_UDP, UDP_SEGMENT, &size, sizeof(size));
	while (now() < end) {
		if (!strcmp(argv[1], "tcp"))
			connect_anew(&to, burst);
		else
			for (int sent = 0; sent < burst; sent += each)
				sendto(sender, buffer, each * size, MSG_DONTWAIT, (void *)&to, sizeof(to));
		// A sender that has fallen behind does not catch up in one long burst.
		due += atoi(argv[5]) * 1000LL;
		if (due < now())
			due = now();
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){ due / 1000000000, due % 1000000000 }, NULL);
	}
	return 0;
}
