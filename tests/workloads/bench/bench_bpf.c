// Until its input ends, keeps an empty program on each named tracepoint; with none named, has the
// kernel time all BPF programs.
// build bench_bpf: gcc -Wall -Werror -O2 -o $OUT $SRC
#include <linux/bpf.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **tracepoints)
{
	struct bpf_insn code[] = { { .code = BPF_ALU64 | BPF_MOV | BPF_K }, { .code = BPF_JMP | BPF_EXIT } };
	static union bpf_attr load, attach, timing;
	long result = 0;

	load.prog_type = BPF_PROG_TYPE_RAW_TRACEPOINT;
	load.insn_cnt = 2;
	load.insns = (unsigned long)code;
	load.license = (unsigned long)"Dual MIT/GPL";
	timing.enable_stats.type = BPF_STATS_RUN_TIME;
	if (count == 1)
		result = syscall(SYS_bpf, BPF_ENABLE_STATS, &timing, sizeof(timing));
	for (int i = 1; i < count && result >= 0; i++) {
		attach.raw_tracepoint.name = (unsigned long)tracepoints[i];
		attach.raw_tracepoint.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
		result = syscall(SYS_bpf, BPF_RAW_TRACEPOINT_OPEN, &attach, sizeof(attach));
	}
	if (result < 0) {
		perror("bench_bpf");
		return 1;
	}
	puts("attached");
	fflush(stdout);
	getchar();
	return 0;
}
