// Sends one buffer that stands for SEGMENTS UDP packets: udp_gso ADDRESS PORT SEGMENTS
// build udp_gso: gcc -O2 -Wall -Werror -o $OUT $SRC
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { SEGMENT_BYTES = 1000, MOST_SEGMENTS = 60 };

int main(int argc, char **argv)
{
	static char payload[SEGMENT_BYTES * MOST_SEGMENTS];
	struct sockaddr_in to = { .sin_family = AF_INET };
	int segment = SEGMENT_BYTES, fd = socket(AF_INET, SOCK_DGRAM, 0);

	if (argc != 4 || !inet_aton(argv[1], &to.sin_addr) || atoi(argv[3]) > MOST_SEGMENTS)
		return 2;
	to.sin_port = htons(atoi(argv[2]));
	if (setsockopt(fd, SOL_UDP, UDP_SEGMENT, &segment, sizeof(segment)) ||
	    sendto(fd, payload, atoi(argv[3]) * segment, 0, (struct sockaddr *)&to, sizeof(to)) < 0) {
		perror("udp_gso");
		return 1;
	}
	return 0;
}
