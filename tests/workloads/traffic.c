// Sockets that nobody reads, and floods for them:
//   traffic deaf SHAPE NAME udp|tcp|mptcp ADDRESS PORT   prints `port N`, and waits to be killed. The shapes:
//     plain     one thread
//     threads   a second thread, named NAME-io
//     forks     a child and a grandchild, named `fork`
//     daemon    likewise, and the first process closes the socket
//   traffic udp|syn ADDRESS PORT PACKETS     each SYN is sent once, from a port of its own
//   traffic frames FROM TO PACKETS           from one interface to another's address, keeping CPU 0 meanwhile
// build traffic: gcc -O2 -Wall -Werror -pthread -o $OUT $SRC
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { BATCH = 64, MULTIPATH = 262, EXPERIMENTAL_TYPE = 0x88b5 };

static int must(int result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
	return result;
}

static struct sockaddr_in6 endpoint(const char *host, const char *port)
{
	struct sockaddr_in6 parsed = { .sin6_family = AF_INET6, .sin6_port = htons(atoi(port)) };
	char address[64];

	snprintf(address, sizeof(address), "%s%s", strchr(host, ':') ? "" : "::ffff:", host);
	if (inet_pton(AF_INET6, address, &parsed.sin6_addr) != 1)
		exit(2);
	return parsed;
}

static void *idle(void *unused)
{
	pause();
	return NULL;
}

static int deaf(const char *shape, const char *name, const char *protocol, struct sockaddr_in6 own)
{
	int is_udp = !strcmp(protocol, "udp"), is_daemon = !strcmp(shape, "daemon"), small = 1;
	int fd = must(socket(AF_INET6, is_udp ? SOCK_DGRAM : SOCK_STREAM, strcmp(protocol, "mptcp") ? 0 : MULTIPATH), "socket");
	socklen_t size = sizeof(own);

	prctl(PR_SET_NAME, name);
	must(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &small, sizeof(small)), "setsockopt");
	must(bind(fd, (void *)&own, size), "bind");
	must(is_udp ? 0 : listen(fd, 0), "listen");
	getsockname(fd, (void *)&own, &size);
	if (!strcmp(shape, "threads")) {
		char second[16];
		pthread_t thread;

		snprintf(second, sizeof(second), "%s-io", name);
		errno = pthread_create(&thread, NULL, idle, NULL) ?: pthread_setname_np(thread, second);
		must(-errno, "starting a thread");
	}
	if ((is_daemon || !strcmp(shape, "forks")) && !must(fork(), "fork")) {
		prctl(PR_SET_NAME, "fork");
		must(fork(), "fork");
		return pause();
	}
	if (is_daemon)
		close(fd);
	printf("port %d\n", ntohs(own.sin6_port));
	fflush(stdout);
	return pause();
}

static int datagrams(struct sockaddr_in6 *to, int left)
{
	static char payload[64];
	struct iovec data = { payload, sizeof(payload) };
	struct mmsghdr batch[BATCH];
	int fd = must(socket(AF_INET6, SOCK_DGRAM, 0), "socket");

	for (int i = 0; i < BATCH; i++)
		batch[i].msg_hdr = (struct msghdr){ to, sizeof(*to), &data, 1 };
	while (left > 0)
		left -= must(sendmmsg(fd, batch, left < BATCH ? left : BATCH, 0), "sendmmsg");
	return 0;
}

static int syns(struct sockaddr_in6 *to, int left)
{
	while (left--) {
		int fd = must(socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");

		must(connect(fd, (void *)to, sizeof(*to)) && errno != EINPROGRESS ? -1 : 0, "connect");
		close(fd);
	}
	return 0;
}

static int frames(const char *from, const char *to, int left)
{
	static char payload[64];
	struct sockaddr_ll address = { AF_PACKET, htons(EXPERIMENTAL_TYPE), if_nametoindex(from), .sll_halen = 6 };
	struct sched_param urgent = { .sched_priority = 50 };
	int fd = must(socket(AF_PACKET, SOCK_DGRAM, 0), "socket"), yes = 1;
	struct ifreq receiver = {};
	cpu_set_t first = {};

	strncpy(receiver.ifr_name, to, IFNAMSIZ - 1);
	must(ioctl(fd, SIOCGIFHWADDR, &receiver), to);
	memcpy(address.sll_addr, receiver.ifr_hwaddr.sa_data, address.sll_halen);
	must(setsockopt(fd, SOL_PACKET, PACKET_QDISC_BYPASS, &yes, sizeof(yes)), "setsockopt");
	CPU_SET(0, &first);
	must(sched_setaffinity(0, sizeof(first), &first) | sched_setscheduler(0, SCHED_FIFO, &urgent), "scheduling");
	while (left > 0) {
		if (sendto(fd, payload, sizeof(payload), 0, (void *)&address, sizeof(address)) >= 0)
			left--;
		else
			must(errno == ENOBUFS ? usleep(1000) : -1, "sendto");
	}
	return 0;
}

int main(int argc, char **argv)
{
	if (argc == 7 && !strcmp(argv[1], "deaf"))
		return deaf(argv[2], argv[3], argv[4], endpoint(argv[5], argv[6]));
	if (argc != 5)
		return 2;
	if (!strcmp(argv[1], "frames"))
		return frames(argv[2], argv[3], atoi(argv[4]));
	struct sockaddr_in6 to = endpoint(argv[2], argv[3]);

	return (strcmp(argv[1], "syn") ? datagrams : syns)(&to, atoi(argv[4]));
}
