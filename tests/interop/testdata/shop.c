// A small server's worth of known behaviour, for the real clients to find in pilotlight's output.
//
//   shop run     for ever: spins in a known call tree for a fifth of a CPU, makes slow calls of
//                wait_for_disk, and sends datagrams to a closed loopback port and to a full socket
//   shop calls   after a line on stdin: makes 300 calls of wait_for_disk, prints the seconds that each
//                took as seen from inside and from outside, and idles
//   shop tree    for ever: spins at the leaves of thousands of distinct stacks
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))

static double seconds(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static inline __attribute__((always_inline)) void spin(double milliseconds)
{
	double end = seconds(CLOCK_THREAD_CPUTIME_ID) + milliseconds / 1e3;
	while (seconds(CLOCK_THREAD_CPUTIME_ID) < end)
		for (volatile int round = 0; round < 20000; round++)
			;
}

FUNCTION void parse_order(void) { spin(3); }
FUNCTION void look_up_price(void) { spin(2); }
FUNCTION void apply_discounts(void) { spin(4); }
FUNCTION void render_receipt(void) { spin(1); }

FUNCTION void price_basket(void)
{
	look_up_price();
	apply_discounts();
}

FUNCTION double wait_for_disk(int microseconds)
{
	double start = seconds(CLOCK_MONOTONIC);
	usleep(microseconds);
	return seconds(CLOCK_MONOTONIC) - start;
}

FUNCTION void save_order(void) { wait_for_disk(3000 + rand() % 6000); }

// A socket that is connected to another takes no datagram from anyone else, and keeps its port ours.
FUNCTION void notify_nobody(void)
{
	static int sender;
	static struct sockaddr_in closed;
	if (!sender) {
		int holder = socket(AF_INET, SOCK_DGRAM, 0);
		socklen_t size = sizeof closed;
		closed = (struct sockaddr_in){ AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
		if (bind(holder, (void *)&closed, size) || getsockname(holder, (void *)&closed, &size) ||
		    connect(holder, (void *)&closed, size))
			abort();
		sender = socket(AF_INET, SOCK_DGRAM, 0);
	}
	for (int datagram = 0; datagram < 5; datagram++)
		sendto(sender, "?", 1, 0, (void *)&closed, sizeof closed);
}

// Fills a socket's buffer, after which every datagram is a real loss.
FUNCTION void write_log(void)
{
	static int unread;
	if (!unread) {
		struct sockaddr_in own = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
		socklen_t size = sizeof own;
		unread = socket(AF_INET, SOCK_DGRAM, 0);
		if (setsockopt(unread, SOL_SOCKET, SO_RCVBUF, &(int){ 1 }, sizeof(int)) ||
		    bind(unread, (void *)&own, size) || getsockname(unread, (void *)&own, &size) ||
		    connect(unread, (void *)&own, size))
			abort();
	}
	for (int line = 0; line < 20; line++)
		send(unread, "?", 1, 0);
}

FUNCTION void handle_order(void)
{
	parse_order();
	price_basket();
	save_order();
	render_receipt();
	notify_nobody();
	write_log();
}

FUNCTION void left(unsigned path, int depth);
FUNCTION void right(unsigned path, int depth);

static inline __attribute__((always_inline)) void descend(unsigned path, int depth)
{
	if (depth == 0)
		spin(0.5);
	else
		(path & 1 ? left : right)(path >> 1, depth - 1);
}

void left(unsigned path, int depth) { descend(path, depth); }
void right(unsigned path, int depth) { descend(path, depth); }

int main(int count, char **arguments)
{
	const char *mode = count > 1 ? arguments[1] : "";
	// Nothing outlives a test run that was killed by long.
	alarm(900);
	while (strcmp(mode, "run") == 0) {
		handle_order();
		usleep(35000);
	}
	while (strcmp(mode, "tree") == 0)
		left(rand(), 24);
	getchar();
	for (int call = 1; call <= 300; call++) {
		double start = seconds(CLOCK_MONOTONIC);
		double inside = wait_for_disk(call % 10 ? 500 + 10 * call : 20000);
		printf("%.9f %.9f\n", inside, seconds(CLOCK_MONOTONIC) - start);
	}
	fflush(stdout);
	pause();
}
