// Receives UDP packets through a socket filter that spins, so that the kernel's work on each takes a time
// that the filter itself measures: slow_receiver ADDRESS:PORT sleep|spin|defer
//   sleep  waits for packets as usual
//   spin   polls for them without pause
//   defer  polls once in a while, and prefers that to interrupts
// For each line of input it prints the packets, the seconds in the filter and its own CPU seconds so far.
// build slow_receiver: gcc -Wall -Werror -O2 -pthread -o $OUT $SRC
#include <arpa/inet.h>
#include <linux/bpf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// The filter stops at whichever comes first.
#define NANOSECONDS 2000000
#define ROUNDS 1250

#define OP(code, to, from, offset, value) { (code), (to), (from), (offset), (value) }
#define CLOCK OP(BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_ktime_get_ns)
// The verifier walks every round, which is slow in a guest, so the rounds are few and long.
#define FOUR(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__

static int receiver, defers;
static _Atomic unsigned long packets;

static int checked(int result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
	return result;
}

static int load_filter(int total)
{
	struct bpf_insn code[] = {
		CLOCK,
		OP(BPF_ALU64 | BPF_MOV | BPF_X, 6, 0, 0, 0),
		OP(BPF_ALU64 | BPF_MOV | BPF_K, 7, 0, 0, ROUNDS),
		// r0 = the time since r6; r7 counts down.
		FOUR(FOUR(CLOCK)),
		OP(BPF_ALU64 | BPF_SUB | BPF_X, 0, 6, 0, 0),
		OP(BPF_ALU64 | BPF_SUB | BPF_K, 7, 0, 0, 1),
		OP(BPF_JMP | BPF_JEQ | BPF_K, 7, 0, 1, 0),
		OP(BPF_JMP | BPF_JLT | BPF_K, 0, 0, -20, NANOSECONDS),
		OP(BPF_LD | BPF_DW | BPF_IMM, 1, BPF_PSEUDO_MAP_VALUE, 0, total),
		OP(0, 0, 0, 0, 0),
		OP(BPF_STX | BPF_DW | BPF_ATOMIC, 1, 0, 0, BPF_ADD),
		OP(BPF_ALU | BPF_MOV | BPF_K, 0, 0, 0, -1),
		OP(BPF_JMP | BPF_EXIT, 0, 0, 0, 0),
	};
	static union bpf_attr load = { .prog_type = BPF_PROG_TYPE_SOCKET_FILTER };

	load.insn_cnt = sizeof(code) / sizeof(*code);
	load.insns = (unsigned long)code;
	load.license = (unsigned long)"MIT";
	return checked(syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load)), "loading the filter");
}

static void set_option(int name, int value)
{
	checked(setsockopt(receiver, SOL_SOCKET, name, &value, sizeof(value)), "setsockopt");
}

static void *receive(void *unused)
{
	char packet[64];

	for (;;) {
		if (recv(receiver, packet, sizeof(packet), defers ? MSG_DONTWAIT : 0) > 0)
			packets++;
		else if (defers)
			usleep(3000);
	}
	return NULL;
}

int main(int count, char **arguments)
{
	static union bpf_attr lookup, create = { .map_type = BPF_MAP_TYPE_ARRAY, .key_size = 4, .value_size = 8, .max_entries = 1 };
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { inet_addr(strtok(arguments[1], ":")) } };
	unsigned long long nanoseconds, key = 0;
	struct timespec own;
	pthread_t thread;

	alarm(300);
	address.sin_port = htons(atoi(strtok(NULL, ":")));
	receiver = checked(socket(AF_INET, SOCK_DGRAM, 0), "socket");
	checked(bind(receiver, (void *)&address, sizeof(address)), "bind");
	lookup.map_fd = checked(syscall(SYS_bpf, BPF_MAP_CREATE, &create, sizeof(create)), "creating a map");
	lookup.key = (unsigned long)&key;
	lookup.value = (unsigned long)&nanoseconds;
	set_option(SO_ATTACH_BPF, load_filter(lookup.map_fd));
	defers = !strcmp(arguments[2], "defer");
	if (strcmp(arguments[2], "sleep"))
		set_option(SO_BUSY_POLL, 200000);
	set_option(SO_PREFER_BUSY_POLL, defers);
	pthread_create(&thread, NULL, receive, NULL);

	setlinebuf(stdout);
	for (int line = 0; getchar() == '\n'; line++) {
		checked(syscall(SYS_bpf, BPF_MAP_LOOKUP_ELEM, &lookup, sizeof(lookup)), "reading the map");
		clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &own);
		printf("%lu %f %f in answer %d.\n", packets, nanoseconds / 1e9, own.tv_sec + own.tv_nsec / 1e9, line);
	}
	return 0;
}
