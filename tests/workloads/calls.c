// Makes calls of known number and length. Each line of input, "ID ACTION COUNT ARGUMENT", is
// answered with "done ID NANOSECONDS CALLS": how long the action took, and how often it called.
//
// build calls: gcc -O2 -Wall -Werror -fomit-frame-pointer -pthread -o $OUT $SRC
// build calls_other: gcc -O1 -Wall -Werror -fcf-protection -pthread -o $OUT $SRC
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define PROBED __attribute__((noipa))
#define KEEP_FRAME() __asm__ volatile("")

static long argument, made;
static volatile long sink;
static pthread_barrier_t together;

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void pin(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		abort();
}

PROBED void tick(void)
{
	sink++;
}

PROBED void delay(long microseconds)
{
	struct timespec time = { microseconds / 1000000, microseconds % 1000000 * 1000 };

	nanosleep(&time, NULL);
}

PROBED void recurse(int depth)
{
	delay(argument);
	if (depth > 1)
		recurse(depth - 1);
	KEEP_FRAME();
}

PROBED void change_cpu(void)
{
	pin(!sched_getcpu());
	delay(argument);
	KEEP_FRAME();
}

PROBED void maybe_escape(jmp_buf *to)
{
	if (to)
		longjmp(*to, 1);
	sink++;
}

PROBED void tail_call(long microseconds)
{
	delay(microseconds);
}

__attribute__((cold, noipa)) static void rarely(void)
{
	delay(argument);
}

/* Its unlikely branch goes to a cold part, and its switch jumps through a table. */
PROBED long branch(long which)
{
	switch (which % 6) {
	case 0: return sink * 3;
	case 1: return sink + 7;
	case 2: return sink ^ 9;
	case 3: return sink << 2;
	case 4: return sink / 5;
	default: rarely(); return sink - which;
	}
}

static __attribute__((noinline)) long cloned(long used, long unused)
{
	return sink += used;
}

/* Loops to its own first instruction, then may leave by a conditional jump to libc. */
long count_down(long times, long jump);
__asm__(".text\n.globl count_down\n.type count_down, @function\n"
	"count_down: dec %rdi\n jg count_down\n test %rsi, %rsi\n jne getpid@PLT\n ret\n"
	".size count_down, . - count_down");

PROBED void serve(long microseconds)
{
	if (microseconds)
		delay(microseconds);
	KEEP_FRAME();
}

PROBED void fast_caller(void)
{
	serve(0);
	KEEP_FRAME();
}

PROBED void slow_caller(void)
{
	serve(argument);
	KEEP_FRAME();
}

static void *sleeper(void *unused)
{
	pthread_barrier_wait(&together);
	delay(argument);
	return NULL;
}

static void *spinner(void *cpu)
{
	pin((long)cpu);
	pthread_barrier_wait(&together);
	/* Both CPUs go idle, and are then kept busy at once. */
	delay(50000);
	for (long end = now() + argument * 1000; now() < end;)
		;
	return NULL;
}

static void *escaper(void *unused)
{
	jmp_buf back;

	for (volatile long i = 0; i < argument; i++)
		if (!setjmp(back))
			maybe_escape(i % 2 ? &back : NULL);
	return NULL;
}

/* Threads that stay alive afterwards, so that nothing is learnt from their exit. */
static void *lingering_sleeper(void *unused)
{
	sleeper(NULL);
	__sync_fetch_and_add(&made, 1);
	pause();
	return NULL;
}

static void in_threads(long count, void *(*job)(void *))
{
	pthread_t threads[count];

	pthread_barrier_init(&together, NULL, count);
	for (long i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, job, (void *)i);
	for (long i = 0; i < count && job != lingering_sleeper; i++)
		pthread_join(threads[i], NULL);
	while (job == lingering_sleeper && __sync_fetch_and_add(&made, 0) < count)
		sched_yield();
}

/* Calls `argument` times a second. Calls that fall due while it is off its CPU are not made up. */
static void paced(long milliseconds)
{
	long gap = 1000000000L / argument, due = now(), end = due + milliseconds * 1000000;

	for (long time; (time = now()) < end;) {
		if (time < due)
			continue;
		due = time - due > gap ? time + gap : due + gap;
		tick();
		made++;
	}
}

static void once(const char *action, long index)
{
	char name[32];

	if (!strcmp(action, "tick")) {
		tick();
	} else if (!strcmp(action, "delay")) {
		delay(argument);
	} else if (!strcmp(action, "recurse")) {
		recurse(4);
	} else if (!strcmp(action, "change_cpu")) {
		change_cpu();
	} else if (!strcmp(action, "tail_call")) {
		tail_call(argument);
		delay(1);
	} else if (!strcmp(action, "branch")) {
		sink = branch(index) + cloned(index, 0);
	} else if (!strcmp(action, "count_down")) {
		count_down(5, index % 2);
	} else if (!strcmp(action, "callers")) {
		(index % 100 ? fast_caller : slow_caller)();
	} else if (!strcmp(action, "rename")) {
		snprintf(name, sizeof(name), "name%ld", index % argument);
		prctl(PR_SET_NAME, name);
		tick();
	} else if (!strcmp(action, "allocate")) {
		int file = open("allocated", O_CREAT | O_RDWR, 0600);

		if (fallocate(file, 0, 0, 4096) || close(file))
			abort();
	} else if (!strcmp(action, "read")) {
		int file = open("/dev/zero", O_RDONLY);

		if (read(file, name, argument) != argument || close(file))
			abort();
	} else {
		abort();
	}
	made++;
}

int main(void)
{
	char action[32];
	long id, count;

	setlinebuf(stdout);
	while (scanf("%ld %31s %ld %ld", &id, action, &count, &argument) == 4) {
		long start = now();

		made = 0;
		if (!strcmp(action, "sleepers"))
			in_threads(count, lingering_sleeper);
		else if (!strcmp(action, "spinners"))
			in_threads(count, spinner);
		else if (!strcmp(action, "escapers"))
			in_threads(count, escaper);
		else if (!strcmp(action, "paced"))
			paced(count);
		else
			for (long i = 0; i < count; i++)
				once(action, i);
		printf("done %ld %ld %ld\n", id, now() - start, made);
	}
	return 0;
}
