// A UDP socket that sends to another over the loopback, on one CPU.
#pragma once
#include <arpa/inet.h>

#include "timed_loop.h"

static int receiver, sender, reads;

// With the mode `drop` the receiver does not read, so every packet is dropped once its buffer is full.
static void open_loop(const char *mode)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	socklen_t length = sizeof(address);

	receiver = socket(AF_INET, SOCK_DGRAM, 0), sender = socket(AF_INET, SOCK_DGRAM, 0);
	reads = mode[0] == 'r';
	stay_on_this_cpu();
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
