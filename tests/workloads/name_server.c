// A DNS server on 127.0.0.1 for which every name has that address.
// build name_server: gcc -Wall -Werror -O2 -static -o $OUT $SRC
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
	// The question's name, type A, class IN, a lifetime of one second, and four bytes.
	static const unsigned char answer[] = { 0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4, 127, 0, 0, 1 };
	struct sockaddr_in own = { AF_INET, htons(53), { htonl(INADDR_LOOPBACK) } }, peer;
	int server = socket(AF_INET, SOCK_DGRAM, 0);
	unsigned char packet[512 + sizeof(answer)];

	if (bind(server, (void *)&own, sizeof(own)))
		return perror("bind"), 1;
	for (;;) {
		socklen_t peer_size = sizeof(peer);
		long size = recvfrom(server, packet, 512, 0, (void *)&peer, &peer_size);

		if (size < 17)
			continue;
		packet[2] |= 0x80;
		packet[3] = 0x80;
		if (packet[size - 3] == 1) {
			packet[7] = 1;
			memcpy(packet + size, answer, sizeof(answer));
			size += sizeof(answer);
		}
		sendto(server, packet, size, 0, (void *)&peer, peer_size);
	}
}
