// Spends all its CPU time inside one PLT stub: stub MILLISECONDS.
//
// A real stub is a single jump, where a sample seldom lands. This one's function is an IFUNC whose
// resolver answers with the stub's own address, so the stub jumps to itself until a timer ends it.
//
// build stub: gcc -Wall -Werror -O2 -fomit-frame-pointer -pie -fPIE -o $OUT $SRC
// build stub_static: gcc -Wall -Werror -O2 -fomit-frame-pointer -static -o $OUT $SRC
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

void endless(void) __attribute__((ifunc("own_stub")));

static void (*own_stub(void))(void)
{
	void (*stub)(void);

	__asm__("lea endless@PLT(%%rip), %0" : "=r"(stub));
	return stub;
}

static void leave(int number)
{
	_exit(0);
}

__attribute__((noipa)) void outer(void)
{
	endless();
	// Keeps the call from becoming a jump, which would leave no frame.
	__asm__ volatile("");
}

int main(int count, char **arguments)
{
	long ms = atol(arguments[1]);
	struct itimerval limit = { .it_value = { ms / 1000, ms % 1000 * 1000 } };

	signal(SIGPROF, leave);
	setitimer(ITIMER_PROF, &limit, NULL);
	outer();
	return 1;
}
