// Takes over loaded BPF programs, and times the UDP loop just before and just after it detaches them,
// so that the machine's drift cancels: bench_switch receive|drop PROGRAM_ID:TRACEPOINT...
// For each line of input it prints the nanoseconds that they add to a packet.
// build bench_switch: gcc -Wall -Werror -O2 -D_GNU_SOURCE -o $OUT $SRC
#include <linux/bpf.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "udp_loop.h"

#define SWITCHES 21
#define CHUNKS 15

static int attach(int program, const char *tracepoint)
{
	static union bpf_attr request;

	request.raw_tracepoint.prog_fd = program;
	request.raw_tracepoint.name = (unsigned long)tracepoint;
	int link = syscall(SYS_bpf, BPF_RAW_TRACEPOINT_OPEN, &request, sizeof(request));

	// A tp_btf program knows its tracepoint, and refuses a name.
	return link < 0 && tracepoint ? attach(program, NULL) : checked(link, "attaching");
}

static double packet_time(void)
{
	double chunks[CHUNKS];

	for (int i = 0; i < CHUNKS; i++)
		chunks[i] = send_chunk();
	return quantile(chunks, CHUNKS, 0.5);
}

int main(int count, char **arguments)
{
	static union bpf_attr find;
	int programs[count], links[count];
	double added[SWITCHES];

	open_loop(arguments[1]);
	for (int i = 2; i < count; i++) {
		find.prog_id = atoi(arguments[i]);
		programs[i] = checked(syscall(SYS_bpf, BPF_PROG_GET_FD_BY_ID, &find, sizeof(find)), arguments[i]);
	}
	setlinebuf(stdout);
	puts("holding");
	for (int round = 0; getchar() == '\n'; round++) {
		for (int turn = 0; turn < SWITCHES; turn++) {
			for (int i = 2; i < count; i++)
				links[i] = attach(programs[i], strchr(arguments[i], ':') + 1);
			packet_time();
			added[turn] = packet_time();
			for (int i = 2; i < count; i++)
				close(links[i]);
			added[turn] -= packet_time();
		}
		printf("%.1f in round %d.\n", quantile(added, SWITCHES, 0.5), round);
	}
	return 0;
}
