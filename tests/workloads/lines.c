// Functions whose control flow is known, for `pilotlight lines`. Tests find a line by its @mark.
// Usage: lines MODE. Prints the nanoseconds that the calls took, and a checksum of what they did.
//
// build lines_O0: gcc -g -O0 -pthread -o $OUT $SRC
// build lines_O2: gcc -g -O2 -fcf-protection -pthread -o $OUT $SRC
// build lines_clang: clang -g -O2 -pthread -o $OUT $SRC
// build lines_split: gcc -g -O2 -pthread -o $OUT $SRC && objcopy --only-keep-debug $OUT $OUT.debug && strip -g $OUT
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static volatile long often, seldom, rounds, rare, sink;
static volatile int three = 3;
static jmp_buf escape;

static inline __attribute__((always_inline)) void only_inlined(int i)
{
	sink += i;
	sink ^= getppid() & 0;
}

APART __attribute__((cold)) void complain(int i)
{
	rare += i;
}

APART void note_often(void)
{
	often++;
}

APART void note_seldom(void)
{
	seldom += 2;
}

APART int work(int i)
{
	if (i % 3) // @branch
		note_often(); // @often
	else
		note_seldom(); // @seldom
	usleep(4000); // @sleep
	only_inlined(i); // @inlined
	for (int round = 0; round < three; round++) {
		rounds += getuid() & 0; // @loop
	}
	if (i == 5) {
		complain(i); // @cold
		rare++;
	}
	return i + 1;
}

APART int descend(int depth)
{
	if (depth == 0) {
		usleep(4000); // @bottom
		return 0;
	}
	sink += descend(depth - 1); // @recurse
	return depth;
}

APART int jump_out(int depth)
{
	if (depth == 0)
		longjmp(escape, 1);
	if (depth > 0)
		sink += jump_out(depth - 1);
	return depth; // @returned
}

APART int quick(int i)
{
	often += i;
	seldom ^= i;
	rounds += i;
	sink -= i;
	return i;
}

APART int locked(void)
{
	__sync_fetch_and_add(&often, 1);
	return often;
}

// Leaves by a conditional tail call if its argument is not 0, and its first instruction heads a loop.
void count_down(int from, int leave);
__asm__(".text\n.globl count_down\n.type count_down, @function\ncount_down:\n"
	"	dec %edi\n	jg count_down\n	test %esi, %esi\n	jne note_often\n	ret\n"
	".size count_down, . - count_down");

// Its second block starts with an instruction that uprobes refuse. It is never reached.
void refused(void);
__asm__(".text\n.globl refused\n.type refused, @function\nrefused:\n"
	"	xor %eax, %eax\n	jz 1f\n	cli\n	inc %eax\n1:	ret\n"
	".size refused, . - refused");

static void *twelve_calls(void *unused)
{
	for (int i = 0; i < 12; i++)
		sink += work(i);
	return unused;
}

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

int main(int count, char **arguments)
{
	const char *mode = count > 1 ? arguments[1] : "";
	long start = now();

	if (!strcmp(mode, "work")) {
		twelve_calls(NULL);
	} else if (!strcmp(mode, "threads")) {
		pthread_t threads[4];

		for (int i = 0; i < 4; i++)
			pthread_create(&threads[i], NULL, twelve_calls, NULL);
		for (int i = 0; i < 4; i++)
			pthread_join(threads[i], NULL);
	} else if (!strcmp(mode, "descend")) {
		for (int i = 0; i < 3; i++)
			descend(100);
	} else if (!strcmp(mode, "jump_out")) {
		for (volatile int i = 0; i < 5; i++)
			if (!setjmp(escape))
				jump_out(3);
		jump_out(-1);
	} else if (!strcmp(mode, "quick")) {
		for (int i = 0; i < 2000; i++)
			quick(i);
	} else if (!strcmp(mode, "odd_code")) {
		for (int i = 0; i < 12; i++) {
			count_down(5, i % 3);
			refused();
			locked();
		}
	} else {
		return 2;
	}
	fprintf(stderr, "took %ld\nchecksum %ld\n", now() - start, often * 31 + seldom * 7 + rare + sink);
	return 0;
}
