// Causes a known number of kernel events.
// Usage: events_known [wait]. One round; or with `wait`, one for each line of its input.
//
// build events_known: gcc -g -O1 -o $OUT $SRC
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

__attribute__((noinline)) void ask_for_parent(void)
{
	for (int i = 0; i < 1000; i++)
		getppid();
}

__attribute__((noinline)) void ask_for_group(void)
{
	for (int i = 0; i < 5; i++)
		getpgrp();
}

static void on_signal(int number)
{
	(void)number;
}

static void run_round(int null)
{
	// Written to, so that their pages are present when the kernel's filter reads them.
	char paths[][80] = { "/nonexistent/a.conf", "/nonexistent/b.log",
			     "/nonexistent/a/folder/far/enough/down/for/several/chunks/c.conf" };
	char bytes[40] = { 0 };

	ask_for_group();
	ask_for_parent();
	// One pwrite of each size from 1 to 40.
	for (size_t size = 1; size <= sizeof(bytes); size++)
		if (pwrite(null, bytes, size, 0) < 0)
			_exit(1);
	// Three fail with EBADF, and two succeed.
	for (int i = 0; i < 5; i++)
		fchdir(i < 3 ? -1 : open("/", O_RDONLY));
	for (int i = 0; i < 3; i++)
		chdir(paths[i]);
	for (int i = 0; i < 10; i++)
		raise(i < 7 ? SIGUSR1 : SIGUSR2);
	for (int i = 0; i < 6; i++)
		prctl(PR_SET_NAME, "events_known");
}

int main(int count, char **arguments)
{
	int null = open("/dev/null", O_WRONLY), rounds = 0;
	char line[16];

	(void)arguments;
	signal(SIGUSR1, on_signal);
	signal(SIGUSR2, on_signal);
	if (count == 1)
		run_round(null);
	while (count > 1 && fgets(line, sizeof(line), stdin)) {
		run_round(null);
		printf("round %d\n", ++rounds);
		fflush(stdout);
	}
	return 0;
}
