// crowd PROCESSES SECONDS: that many processes are all runnable for that long, from the first line of input.
//
// build crowd: gcc -O2 -Wall -Werror -o $OUT $SRC
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

int main(int count, char **arguments)
{
	int gate[2];
	time_t end;

	if (pipe(gate))
		return 1;
	for (int left = atoi(arguments[1]); left; left--) {
		if (fork())
			continue;
		close(gate[1]);
		if (read(gate[0], &end, sizeof(end)) == sizeof(end))
			while (time(NULL) < end)
				;
		return 0;
	}
	puts("ready");
	fflush(stdout);
	getchar();
	end = time(NULL) + atoi(arguments[2]);
	time_t *ends = calloc(atoi(arguments[1]), sizeof(end));

	for (int index = 0; index < atoi(arguments[1]); index++)
		ends[index] = end;
	if (write(gate[1], ends, atoi(arguments[1]) * sizeof(end)) < 0)
		return 1;
	while (wait(NULL) > 0)
		;
}
