// Spins at the end of random call paths, so that nearly every sample has a stack of its own, for
// ten minutes at most: bench_tree DEPTH [SLEEP_MICROSECONDS]
// build bench_tree: gcc -Wall -Werror -O2 -fomit-frame-pointer -o $OUT $SRC
#include <stdlib.h>
#include <unistd.h>

static volatile unsigned long sink;
static void (*branches[8])(int);

#define BRANCH(number)                                          \
	__attribute__((noipa)) void branch##number(int depth)   \
	{                                                       \
		if (depth)                                      \
			branches[random() % 8](depth - 1);      \
		else                                            \
			for (int i = 0; i < 50000; i++)         \
				sink += number;                 \
		sink++;                                         \
	}
BRANCH(0) BRANCH(1) BRANCH(2) BRANCH(3) BRANCH(4) BRANCH(5) BRANCH(6) BRANCH(7)

static void (*branches[8])(int) = { branch0, branch1, branch2, branch3, branch4, branch5, branch6, branch7 };

int main(int count, char **arguments)
{
	srandom(getpid());
	alarm(600);
	for (;;) {
		for (int i = 0; i < 10; i++)
			branch0(atoi(arguments[1]));
		if (count > 2)
			usleep(atoi(arguments[2]));
	}
}
