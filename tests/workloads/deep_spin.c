// build deep_spin: gcc -Wall -Werror -O2 -g -fomit-frame-pointer -o $OUT $SRC
// Works beneath 100 KiB of stack, with a getppid and a pause after each millisecond or so.
#include <unistd.h>

static inline __attribute__((always_inline)) void inlined_work(void)
{
	for (volatile int left = 500000; left; left--)
		;
}

__attribute__((noipa)) void descend(int depth)
{
	volatile char frame[1000];

	frame[0] = 0;
	if (depth)
		descend(depth - 1);
	for (int round = 0; !depth && round < 100000; round++) {
		inlined_work();
		getppid();
		usleep(2000);
	}
	frame[1] = frame[0];
}

int main(void)
{
	descend(100);
}
