// Loads a long BPF program named "spinner", and runs it for two minutes at most.
// build bpf_spinner: gcc -Wall -Werror -O2 -o $OUT $SRC
#include <linux/bpf.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LENGTH 2000

int main(void)
{
	static struct bpf_insn code[LENGTH] = { { .code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1 } };
	static char packet[64];

	for (int i = 1; i < LENGTH - 1; i++)
		code[i] = (struct bpf_insn){ .code = BPF_ALU64 | BPF_MUL | BPF_K, .imm = 3 };
	code[LENGTH - 1].code = BPF_JMP | BPF_EXIT;

	union bpf_attr load = {
		.prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
		.insn_cnt = LENGTH,
		.insns = (unsigned long)code,
		.license = (unsigned long)"MIT",
		.prog_name = "spinner",
	};
	union bpf_attr run = { .test = { .data_in = (unsigned long)packet, .data_size_in = sizeof(packet), .repeat = 1000 } };

	run.test.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	alarm(120);
	while (!syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)))
		run.test.data_size_out = run.test.ctx_size_out = 0;
	perror("bpf");
	return 1;
}
