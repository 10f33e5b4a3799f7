/* The kernel's packets, devices and sockets, as far as a drop needs them. */
#pragma once

#include "task.h"

#define IFNAMSIZ 16
#define NETDEV_HASHENTRIES 256
#define MAX_DEVICES_IN_BUCKET 16
#define SKB_DST_NOREF 1UL
#define IFF_UP 1
#define LINK_STATE_NOCARRIER 4
#define IF_OPER_DOWN 2
#define IF_OPER_LOWERLAYERDOWN 3
#define AF_INET 2
#define AF_INET6 10
#define TCP_TIME_WAIT 6
#define TCP_LISTEN 10
#define TCP_NEW_SYN_RECV 12
#define IPPROTO_TCP 6
#define IPPROTO_UDP 17

struct hlist_node {
	struct hlist_node *next;
} KERNEL_TYPE;
struct hlist_head {
	struct hlist_node *first;
} KERNEL_TYPE;
struct local_ports {
	u32 range;
} KERNEL_TYPE;
struct local_ports___before_6_8 {
	int range[2];
} KERNEL_TYPE;
struct netns_ipv4 {
	struct local_ports ip_local_ports;
} KERNEL_TYPE;
struct list_head {
	struct list_head *next, *prev;
} KERNEL_TYPE;
struct net {
	struct list_head list;
	struct netns_ipv4 ipv4;
	struct ns_common ns;
	u64 net_cookie;
	struct net_device *loopback_dev;
	struct hlist_head *dev_index_head;
} KERNEL_TYPE;
typedef struct {
	struct net *net;
} KERNEL_TYPE possible_net_t;
struct net_device {
	char name[IFNAMSIZ];
	int ifindex;
	unsigned int flags;
	unsigned long state;
	unsigned int operstate;
	possible_net_t nd_net;
	struct hlist_node index_hlist;
} KERNEL_TYPE;
struct sock_common {
	u16 skc_num;
	unsigned short skc_family;
	volatile unsigned char skc_state;
	possible_net_t skc_net;
} KERNEL_TYPE;
struct sock_cgroup_data {
	struct cgroup *cgroup;
} KERNEL_TYPE;
struct sock {
	struct sock_common __sk_common;
	struct sock_cgroup_data sk_cgrp_data;
} KERNEL_TYPE;
struct dst_entry {
	struct net_device *dev;
} KERNEL_TYPE;
struct skb_shared_info {
	unsigned short gso_segs;
} KERNEL_TYPE;
struct sk_buff {
	struct net_device *dev;
	struct sock *sk;
	unsigned long _skb_refdst;
	unsigned long _nfct;
	unsigned int data_len;
	u16 protocol;
	u16 network_header;
	unsigned int tail;
	int skb_iif;
	unsigned int end;
	unsigned char *head;
} KERNEL_TYPE;

/*
 * skb->dev shares its place with a tree node and UDP's scratch word. A load through a bad pointer
 * gives 0, and only a true device leads to a namespace whose loopback device leads back.
 */
static __always_inline bool is_device(struct net_device *dev)
{
	struct net *net = dev->nd_net.net;

	return net && net->loopback_dev->nd_net.net == net;
}

/* Some time after the carrier has come, a worker changes `operstate` and then starts the queues. */
static __always_inline bool is_down(struct net_device *dev)
{
	return !(dev->flags & IFF_UP) || (dev->state & LINK_STATE_NOCARRIER) ||
	       dev->operstate == IF_OPER_DOWN || dev->operstate == IF_OPER_LOWERLAYERDOWN;
}

/* Unix and netlink sockets free their messages through the same tracepoint. */
static __always_inline bool is_inet(struct sock *sk)
{
	u16 family = sk->__sk_common.skc_family;

	return family == AF_INET || family == AF_INET6;
}

/* The id of the socket's cgroup in the unified hierarchy, or 0. */
static __always_inline u64 socket_cgroup(struct sock *sk)
{
	u8 state = sk->__sk_common.skc_state;

	/* In these states only the common part of a socket exists. */
	if (!bpf_core_field_exists(sk->sk_cgrp_data.cgroup) || state == TCP_TIME_WAIT ||
	    state == TCP_NEW_SYN_RECV)
		return 0;
	return sk->sk_cgrp_data.cgroup->kn->id;
}

/* TCP clears skb->dev, but the packet's route still has a device of the same namespace. */
static __always_inline struct net *routed_namespace(struct sk_buff *skb)
{
	struct dst_entry *route = (void *)(skb->_skb_refdst & ~SKB_DST_NOREF);

	return route ? BPF_CORE_READ(route, dev, nd_net.net) : NULL;
}

/* A buffer that GRO or GSO has joined stands for several packets, and is never linear. */
static __always_inline u32 packets_in(struct sk_buff *skb)
{
	if (!skb->data_len)
		return 1;
	struct skb_shared_info *shared = (void *)(BPF_CORE_READ(skb, head) + skb->end);

	return BPF_CORE_READ(shared, gso_segs) ?: 1;
}

/* Whether the namespace gives this port to sockets that ask for none. */
static __always_inline bool is_in_ephemeral_range(struct net *net, u32 port)
{
	struct local_ports *ports = &net->ipv4.ip_local_ports;
	u32 range[2] = {};

	if (bpf_core_field_exists(ports->range)) {
		u32 both = BPF_CORE_READ(ports, range);

		range[0] = both & 0xffff;
		range[1] = both >> 16;
	} else {
		bpf_core_read(range, sizeof(range), &((struct local_ports___before_6_8 *)ports)->range);
	}
	return range[0] <= port && port <= range[1];
}

/* As dev_get_by_index_rcu() finds it. Leaves `name` alone if there is no such device. */
static __always_inline void name_interface(u8 *name, struct net *net, u32 ifindex)
{
	struct hlist_head *bucket = BPF_CORE_READ(net, dev_index_head) + ifindex % NETDEV_HASHENTRIES;
	struct hlist_node *node = BPF_CORE_READ(bucket, first);

	for (int i = 0; i < MAX_DEVICES_IN_BUCKET && node; i++) {
		struct net_device *dev = (void *)node - bpf_core_field_offset(struct net_device, index_hlist);

		if (BPF_CORE_READ(dev, ifindex) == ifindex) {
			bpf_core_read_str(name, IFNAMSIZ, &dev->name);
			return;
		}
		node = BPF_CORE_READ(node, next);
	}
}
