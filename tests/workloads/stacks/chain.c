// Spends CPU time under a known call chain: chain MODE MILLISECONDS [ARGUMENT].
// build chain: gcc -Wall -Werror -O2 -fno-builtin -fomit-frame-pointer -pie -fPIE -pthread -o $OUT $SRC
// build chain_fixed: gcc -O2 -fomit-frame-pointer -no-pie -fno-PIE -pthread -o $OUT $SRC
// build chain_static: gcc -O2 -fomit-frame-pointer -static -DSTATIC -pthread -o $OUT $SRC
// build chain_spie: gcc -O2 -fomit-frame-pointer -static-pie -DSTATIC -pthread -o $OUT $SRC
// build chain_clang: clang -Wall -Werror -O2 -fomit-frame-pointer -pthread -o $OUT $SRC
// build chain_fp: gcc -O2 -fno-omit-frame-pointer -pthread -o $OUT $SRC
// build chain_dwarf: gcc -O2 -g -fomit-frame-pointer -pthread -o $OUT $SRC
// build chain_musl: musl-gcc -O2 -fomit-frame-pointer -pthread -o $OUT $SRC
// build chain_inside: gcc -O2 -fno-omit-frame-pointer -static -DSTATIC -pthread -o $OUT $SRC && strip -o $OUT.stripped $OUT
// build chain_lib.so: gcc -O2 -fomit-frame-pointer -shared -fPIC -DLIBRARY -o $OUT $SRC
#include <ctype.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// Keeps a call from becoming a jump, which would leave no frame.
#define STAY() __asm__ volatile("" ::: "memory")
#ifdef __clang__
#define FRAME __attribute__((noinline))
#else
#define FRAME __attribute__((noipa))
#endif

static volatile unsigned long sink;

static double cpu_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static inline __attribute__((always_inline)) void inlined_spin(void)
{
	for (int i = 0; i < 50000; i++) sink += i; // the hot line
}

static inline __attribute__((always_inline)) void burn(double ms)
{
	for (double end = cpu_ms() + ms; cpu_ms() < end;)
		inlined_spin();
}

#ifdef LIBRARY
FRAME void library_leaf(double ms) { burn(ms); }
#else
static const char *mode, *argument;
static double total_ms;

FRAME void three_quarters(double ms) { burn(ms); }
FRAME void one_quarter(double ms) { burn(ms); }
static FRAME void leaf(double ms) { burn(ms); }
static FRAME void on_signal(int number) { leaf(total_ms); STAY(); }

// Rounds of uneven length, so that the sampler cannot fall in step with them.
static FRAME void split(void)
{
	for (double end = cpu_ms() + total_ms; cpu_ms() < end;) {
		double unit = 1 + rand() % 400 / 100.0;

		three_quarters(3 * unit);
		one_quarter(unit);
	}
}

static FRAME void library_calls(void)
{
	char text[64] = "";
	struct timespec now;

	for (double end = cpu_ms() + total_ms; cpu_ms() < end;)
		for (int i = 0; i < 5000; i++) {
			if (mode[0] == 'p') {
				sink += (toascii)(i) + (toascii)(i + 1) + (isascii)(i + 2) + (isascii)(i + 3);
			} else if (mode[0] == 'v') {
				clock_gettime(CLOCK_MONOTONIC, &now);
			} else {
				void *volatile block = malloc(16 + i % 512);

				snprintf(text, sizeof(text), "%d %s %f", i, mode, i / 7.0);
				sink += strlen(text);
				free(block);
			}
		}
}

static FRAME void descend(int depth)
{
	volatile char room[2048];

	room[depth] = 0;
	if (depth)
		descend(depth - 1);
	else
		leaf(total_ms);
	sink += room[0];
}

// Runs generated code that keeps a frame pointer, and says where it lies.
static FRAME void generated(void)
{
	// push %rbp; mov %rsp,%rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret
	static const unsigned char code[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3 };
	void *page = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(page, code, sizeof(code));
	printf("code at %p\n", page);
	fflush(stdout);
	getchar();
	for (double end = cpu_ms() + total_ms; cpu_ms() < end;)
		((void (*)(long))page)(1000000);
}

static FRAME void inner(void)
{
	if (!strcmp(mode, "split"))
		split();
	else if (!strcmp(mode, "plt") || !strcmp(mode, "vdso") || !strcmp(mode, "libc"))
		library_calls();
	else if (!strcmp(mode, "signal"))
		signal(SIGUSR1, on_signal), raise(SIGUSR1);
	else if (!strcmp(mode, "deep"))
		descend(60);
	else if (!strcmp(mode, "jit"))
		generated();
#ifndef STATIC
	else if (!strcmp(mode, "dlopen")) {
		// Late enough for the process to have been sampled without it.
		leaf(100);
		((void (*)(double))dlsym(dlopen(argument, RTLD_NOW), "library_leaf"))(total_ms);
	}
#endif
	else if (!strcmp(mode, "exec"))
		leaf(total_ms), execl(argument, argument, "split", "300", NULL);
	else
		leaf(total_ms);
	STAY();
}

FRAME void *outer(void *unused)
{
	inner();
	STAY();
	return 0;
}

int main(int count, char **arguments)
{
	pthread_t threads[2];

	mode = arguments[1], total_ms = atof(arguments[2]), argument = arguments[3];
	if (!strcmp(mode, "wait"))
		puts("ready"), fflush(stdout), getchar();
	if (strcmp(mode, "threads"))
		return !!outer(0);
	total_ms /= 2;
	for (int i = 0; i < 2; i++)
		pthread_create(&threads[i], 0, outer, 0);
	// The threads outlive the main one.
	pthread_exit(0);
}
#endif
