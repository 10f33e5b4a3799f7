// What the benchmarks' loops share.
#pragma once
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// Turns of a loop. Few enough to fit between a shared machine's disturbances.
#define CHUNK 64

static double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

static long checked(long result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
	return result;
}

static void stay_on_this_cpu(void)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	checked(sched_setaffinity(0, sizeof(cpus), &cpus), "pinning");
}

static int ascending(const void *one, const void *other)
{
	return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

static double quantile(double *figures, int count, double share)
{
	qsort(figures, count, sizeof(*figures), ascending);
	return figures[(int)(count * share)];
}
