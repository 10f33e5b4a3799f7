/* Reads a dropped packet's IP and transport headers. */
#pragma once

#include "drops_net.h"

#define ADDRESS_BYTES 16
#define ETH_P_IP 2048
#define ETH_P_IPV6 34525
#define IPV4_HEADER_BYTES 20
#define IPV4_OFFSET_MASK 0x1fff
#define IPV4_FIRST_MULTICAST_BYTE 224
#define IPV6_MULTICAST_BYTE 0xff
#define IPPROTO_SCTP 132

/* What could not be read stays 0. */
struct flow {
	/* An IPv4 address is mapped to IPv6. */
	u64 peer[2];
	/* The destination's. */
	u16 port;
	u8 protocol;
	bool is_unicast;
};

union ip_header {
	struct {
		u8 version_and_words, service;
		u16 length, id, fragment;
		u8 time_to_live, protocol;
		u16 checksum;
		u32 source, destination;
		/* The transport header, unless there are options. */
		u16 ports[2];
	} four;
	struct {
		u32 version_and_label;
		u16 length;
		u8 next_header, hop_limit;
		u64 source[2], destination[2];
		u16 ports[2];
	} six;
};

/* `header` is room to work in. The peer is the source of a packet that is received, and the destination of one that `is_sent`. */
static __always_inline void read_flow(struct sk_buff *skb, union ip_header *header, struct flow *flow, bool is_sent)
{
	u32 offset = skb->network_header, type = __builtin_bswap16(skb->protocol);
	u8 *start = BPF_CORE_READ(skb, head) + offset;
	u16 port = 0;

	/* More than a buffer's data may be read, since its shared part follows. */
	if (offset + IPV4_HEADER_BYTES > skb->tail || bpf_probe_read_kernel(header, sizeof(*header), start))
		return;
	if (type == ETH_P_IP) {
		u32 header_bytes = (header->four.version_and_words & 0xf) * 4;

		flow->protocol = header->four.protocol;
		flow->peer[1] = (u64)(is_sent ? header->four.destination : header->four.source) << 32 | 0xffff0000;
		flow->is_unicast = (u8)header->four.destination < IPV4_FIRST_MULTICAST_BYTE;
		port = header->four.ports[1];
		if (header_bytes != IPV4_HEADER_BYTES)
			bpf_probe_read_kernel(&port, sizeof(port), start + header_bytes + sizeof(port));
		/* Only a datagram's first fragment has the ports. */
		if (__builtin_bswap16(header->four.fragment) & IPV4_OFFSET_MASK)
			port = 0;
		offset += header_bytes;
	} else if (type == ETH_P_IPV6) {
		flow->protocol = header->six.next_header;
		flow->peer[0] = is_sent ? header->six.destination[0] : header->six.source[0];
		flow->peer[1] = is_sent ? header->six.destination[1] : header->six.source[1];
		flow->is_unicast = (u8)header->six.destination[0] != IPV6_MULTICAST_BYTE;
		port = header->six.ports[1];
		offset += __builtin_offsetof(union ip_header, six.ports);
	}
	bool has_ports = flow->protocol == IPPROTO_TCP || flow->protocol == IPPROTO_UDP || flow->protocol == IPPROTO_SCTP;

	if (has_ports && offset + sizeof(header->four.ports) <= skb->tail)
		flow->port = __builtin_bswap16(port);
}
