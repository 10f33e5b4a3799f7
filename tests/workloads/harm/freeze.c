// freeze THREAD: holds one thread of another process still until its own input ends.
//
// build freeze: gcc -O2 -Wall -Werror -o $OUT $SRC
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>

int main(int count, char **arguments)
{
	int thread = atoi(arguments[1]);

	if (ptrace(PTRACE_SEIZE, thread, 0, 0) || ptrace(PTRACE_INTERRUPT, thread, 0, 0))
		return perror("ptrace"), 1;
	getchar();
}
