// A UDP socket that sends to another over the loopback, on one CPU.
#pragma once
#include <arpa/inet.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// Packets. Few enough to fit between a shared machine's disturbances.
#define CHUNK 64

static int receiver, sender, reads;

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

// With the mode `drop` the receiver does not read, so every packet is dropped once its buffer is full.
static void open_loop(const char *mode)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	socklen_t length = sizeof(address);
	cpu_set_t cpus;

	receiver = socket(AF_INET, SOCK_DGRAM, 0), sender = socket(AF_INET, SOCK_DGRAM, 0);
	reads = mode[0] == 'r';
	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	checked(sched_setaffinity(0, sizeof(cpus), &cpus), "pinning");
	checked(bind(receiver, (void *)&address, length), "bind");
	checked(getsockname(receiver, (void *)&address, &length), "getsockname");
	checked(connect(sender, (void *)&address, length), "connect");
}

// Sends a chunk, and returns the nanoseconds a packet.
static double send_chunk(void)
{
	char packet[32] = "";
	double start = now_ns();

	for (int i = 0; i < CHUNK; i++) {
		send(sender, packet, sizeof(packet), 0);
		if (reads)
			recv(receiver, packet, sizeof(packet), 0);
	}
	return (now_ns() - start) / CHUNK;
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
