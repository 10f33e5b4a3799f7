/* Counts dropped packets by reason, function and victim, and sends the stacks of a share of them. */
#include "drops_headers.h"
#include "stack.h"

#define FUNCTION_BYTES 64
#define CACHED_SITES 4
#define BPF_MAP_TYPE_QUEUE 22
/* A site sends a stack for about each eighth of its recent drops. */
#define STACK_STRIDE_SHIFT 3
/* A site with fewer recent drops is quiet. Quiet sites have a stack quota of their own. */
#define QUIET_DROPS 16
#define NANOSECONDS_PER_SECOND 1000000000ULL

enum site_flag {
	/* What the packet's fields suggest. */
	SITE_RECEIVED = 1,
	SITE_SENT = 2,
	/* The table was too full to tell victims apart. */
	SITE_OVERFLOW = 4,
	/* The packet has no conntrack entry. It is noted only for REASON_NETFILTER. */
	SITE_UNTRACKED = 8,
	/* These two only for REASON_BY_DEVICE. */
	SITE_DEVICE_DOWN = 16,
	SITE_NOT_UNICAST = 32,
};

/* What is worth noting of a drop, by its reason. */
enum reason_flag {
	/* A loss at a socket, whose port leads to its owner. */
	REASON_AT_SOCKET = 1,
	/* The packet was being received, whatever its fields suggest. */
	REASON_RECEIVED = 2,
	REASON_NETFILTER = 4,
	/* It is a loss only at a device that is up, or only of a unicast packet. */
	REASON_BY_DEVICE = 8,
};

/* Where and why packets are dropped. Addresses and ids are cut to 32 bits, for a faster hash. */
struct site_key {
	u32 location;
	u32 reason;
	/* The namespace's cookie: unlike its inode, it is never used again. */
	u32 netns;
	u32 ifindex;
	u32 cgroup;
	/* That to which the packet was sent. */
	u16 port;
	u8 protocol;
	u8 flags;
	/* A hash of the peer's address. */
	u64 peer;
};

/* A site's names, taken at its first drop, while the device is sure to exist. */
struct site_names {
	/* The site's place in each CPU's part of `counts`. */
	u64 slot;
	u64 cgroup;
	/* A struct net, which may have been freed since. */
	u64 net;
	u64 net_has_ended;
	u32 netns_inode;
	u32 port_is_in_ephemeral_range;
	u8 peer[ADDRESS_BYTES];
	u8 interface[IFNAMSIZ];
	u8 function[FUNCTION_BYTES];
};

/* One CPU's. The kernel never nests this program on a CPU, so plain additions are safe. */
struct site_count {
	u64 packets;
	/* The packets that shared a buffer with another, which the kernel's own counters leave out. */
	u64 joined;
	/* The low bits of `packets` when a stack was last sent, and when one is next due. */
	u32 reported;
	u32 due;
	/* Drops of late: halved for each second since `second`. */
	u32 recent;
	u32 second;
};

/* In a flood the same few sites recur, and this spares them the hash table. */
struct cached_site {
	u64 key[sizeof(struct site_key) / sizeof(u64)];
	u64 slot;
};

struct cpu_row {
	u64 calls;
	u64 uncounted;
	u64 scratch;
	/* These two would not fit on the stack. */
	u64 header[sizeof(union ip_header) / sizeof(u64)];
	struct site_names new_site;
	u64 padding[2];
	struct cached_site cache[CACHED_SITES];
};

/* Shared with user space. */
struct control {
	/* The stacks that may be sent in a second. */
	u64 quiet_per_second;
	u64 busy_per_second;
	/* The second of the monotonic clock that the quotas are for, and what is left of them. */
	u64 second;
	s64 quiet_quota;
	s64 busy_quota;
	u64 sites_added;
	u64 sites_removed;
	/* Slots from this one on have never been used. */
	u64 fresh_slot;
};

const volatile bool has_rx_socket;
/* Whether every drop is split by its port, and by its peer. */
const volatile bool by_port, by_peer;
const volatile u32 max_sites;
const volatile u8 reason_flags[256];
/* 0 for no stacks. */
const volatile u32 stack_source;

/* `max_sites` for each CPU. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct site_count);
} counts SEC(".maps");

/* Slots that user space has emptied for new sites. */
struct {
	__uint(type, BPF_MAP_TYPE_QUEUE);
	__uint(max_entries, 1);
	__type(value, u64);
} free_slots SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct site_key);
	__type(value, struct site_names);
} sites SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct cpu_row);
} cpus SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct control);
} controls SEC(".maps");

/* These put the types in the skeleton, from which user space takes their layout. */
struct site_names site_names_type;
struct site_count site_count_type;
struct cpu_row cpu_row_type;
struct control control_type;
enum site_flag site_flag_type;
enum reason_flag reason_flag_type;

struct victim {
	/* A struct net, for probed reads. */
	u64 net;
	u64 cgroup;
	/* The socket's own; 0 if the drop names none. */
	u64 port;
	/* Whether the packet's device was found, and whether that is down. */
	bool has_device, is_device_down;
};

static __always_inline struct control *get_control(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&controls, &zero);
}

static __always_inline void set_namespace(struct site_key *key, struct victim *victim, struct net *net)
{
	victim->net = (u64)net;
	key->netns = net->net_cookie;
}

static __always_inline void set_socket(struct site_key *key, struct victim *victim, struct sock *sk)
{
	set_namespace(key, victim, sk->__sk_common.skc_net.net);
	key->cgroup = victim->cgroup = socket_cgroup(sk);
	victim->port = sk->__sk_common.skc_num;
}

/*
 * The receiving socket, where the tracepoint names it, is the surest witness. Next comes the device.
 * Until the IP layer has the packet, skb->sk is still the sender's, so it serves only without one.
 */
static __always_inline void find_victim(u64 *ctx, struct cpu_row *row, struct site_key *key,
					struct victim *victim)
{
	struct sk_buff *skb = (void *)ctx[0];
	u32 arrived_by = skb->skb_iif;

	key->ifindex = arrived_by;
	key->flags = arrived_by ? SITE_RECEIVED : 0;
	if (has_rx_socket) {
		struct sock *receiver = (void *)ctx[3];
		/* Before commit 838a10bd2ebf the verifier removes a test of this pointer for NULL. */
		volatile u64 *address = &row->scratch;

		*address = (u64)receiver;
		if (*address && receiver && is_inet(receiver)) {
			set_socket(key, victim, receiver);
			return;
		}
	}
	struct net_device *dev = skb->dev;

	if (dev && is_device(dev)) {
		set_namespace(key, victim, dev->nd_net.net);
		key->ifindex = dev->ifindex;
		victim->has_device = true;
		victim->is_device_down = is_down(dev);
		if (arrived_by ? arrived_by != key->ifindex : skb->sk != NULL)
			key->flags = SITE_SENT;
		return;
	}
	struct sock *owner = skb->sk;

	if (owner && is_inet(owner)) {
		set_socket(key, victim, owner);
		if (!arrived_by)
			key->flags = SITE_SENT;
		return;
	}
	struct net *routed = routed_namespace(skb);

	if (routed) {
		victim->net = (u64)routed;
		key->netns = BPF_CORE_READ(routed, net_cookie);
	} else {
		key->ifindex = 0;
	}
}

/* Notes what the reason asks for. Before Linux 6.11 only the packet's headers can tell the socket. */
static __always_inline void add_details(struct sk_buff *skb, struct cpu_row *row, struct site_key *key,
					struct victim *victim, struct flow *flow)
{
	u64 reason = key->reason;

	/* The verifier must see the test on the register that indexes. */
	barrier_var(reason);
	u32 wanted = reason < sizeof(reason_flags) ? reason_flags[reason] : 0;

	if ((wanted & REASON_NETFILTER) && bpf_core_field_exists(skb->_nfct) && !skb->_nfct)
		key->flags |= SITE_UNTRACKED;
	if (wanted & REASON_AT_SOCKET)
		key->port = victim->port;
	bool by_device = (wanted & REASON_BY_DEVICE) && victim->has_device;

	if (!by_port && !by_peer && !by_device && (key->port || !(wanted & REASON_AT_SOCKET)))
		return;
	read_flow(skb, (void *)row->header, flow, (key->flags & SITE_SENT) && !(wanted & REASON_RECEIVED));
	if (by_device)
		key->flags |= (victim->is_device_down ? SITE_DEVICE_DOWN : 0) | (flow->is_unicast ? 0 : SITE_NOT_UNICAST);
	if (by_port)
		key->protocol = flow->protocol;
	if (!key->port && (by_port || (wanted & REASON_AT_SOCKET)))
		key->port = flow->port;
	if (by_peer)
		key->peer = flow->peer[0] * 0x9e3779b97f4a7c15ULL + flow->peer[1];
}

/* As the table fills, new sites lose their peer, then their port, and at last their place. */
static __always_inline void coarsen(struct site_key *key, u64 sites)
{
	u64 eighths = sites * 8 / max_sites;

	if (eighths >= 5)
		key->peer = 0;
	if (eighths >= 6)
		key->port = key->protocol = 0;
	if (eighths >= 7) {
		key->netns = key->ifindex = key->cgroup = 0;
		key->flags |= SITE_OVERFLOW;
	}
}

/* What is known of a drop. */
struct drop {
	struct site_key key;
	struct victim victim;
	struct flow flow;
};

static __always_inline void describe(u64 *ctx, struct cpu_row *row, struct drop *drop)
{
	*drop = (struct drop){ .key = { .location = ctx[1], .reason = ctx[2] } };
	find_victim(ctx, row, &drop->key, &drop->victim);
	add_details((void *)ctx[0], row, &drop->key, &drop->victim, &drop->flow);
}

static __noinline struct site_names *add_site(struct drop *drop, u64 location, struct site_names *site)
{
	struct site_key *key = &drop->key;
	struct victim *victim = &drop->victim;
	static const char symbol_format[] = "%ps";
	struct control *control = get_control();
	struct site_names *known;

	if (!control)
		return NULL;
	coarsen(key, control->sites_added - control->sites_removed);
	known = bpf_map_lookup_elem(&sites, key);
	if (known)
		return known;
	*site = (struct site_names){};
	if (key->peer)
		__builtin_memcpy(site->peer, drop->flow.peer, sizeof(site->peer));
	/* Without a namespace, nothing shows that the port is not ephemeral. */
	site->port_is_in_ephemeral_range = true;
	if (victim->net && !(key->flags & SITE_OVERFLOW)) {
		struct net *net = (void *)victim->net;

		site->net = victim->net;
		site->cgroup = victim->cgroup;
		site->netns_inode = BPF_CORE_READ(net, ns.inum);
		site->port_is_in_ephemeral_range = is_in_ephemeral_range(net, key->port);
		name_interface(site->interface, net, key->ifindex);
	}
	if (bpf_map_pop_elem(&free_slots, &site->slot))
		site->slot = __sync_fetch_and_add(&control->fresh_slot, 1);
	if (site->slot >= max_sites)
		return NULL;
	/* The call may be a function's last instruction, and its return address the next one's first. */
	location -= 1;
	bpf_snprintf((char *)site->function, sizeof(site->function), symbol_format, &location, sizeof(location));
	/* Another CPU may have added the site meanwhile. */
	if (bpf_map_update_elem(&sites, key, site, BPF_NOEXIST))
		bpf_map_push_elem(&free_slots, &site->slot, 0);
	else
		__sync_fetch_and_add(&control->sites_added, 1);
	return bpf_map_lookup_elem(&sites, key);
}

/* Fills a place in the cache with a drop's site, which is added if it is new. False if there is no room. */
static __noinline bool cache_site(u64 *ctx, struct cpu_row *row, struct cached_site *cached)
{
	struct drop drop;

	describe(ctx, row, &drop);
	struct site_names *site = bpf_map_lookup_elem(&sites, &drop.key) ?: add_site(&drop, ctx[1], &row->new_site);

	if (!site)
		return false;
	/* A key that was coarsened is cached as that, so a drop with the full one looks again. */
	__builtin_memcpy(cached->key, &drop.key, sizeof(drop.key));
	cached->slot = site->slot;
	return true;
}

/* The drop is described here only for its key, so the compiler leaves out the rest and keeps it in registers. */
static __always_inline struct cached_site *find_site(u64 *ctx, struct cpu_row *row)
{
	struct drop drop;
	struct site_key *key = &drop.key;

	describe(ctx, row, &drop);
	struct cached_site *cached = &row->cache[(key->reason ^ key->netns ^ key->port) % CACHED_SITES];
	/* As a little-endian processor lays the key out. */
	u64 differs = (cached->key[0] ^ (key->location | (u64)key->reason << 32)) |
		      (cached->key[1] ^ (key->netns | (u64)key->ifindex << 32)) |
		      (cached->key[2] ^ (key->cgroup | (u64)key->port << 32 | (u64)key->protocol << 48 |
					 (u64)key->flags << 56)) |
		      (by_peer ? cached->key[3] ^ key->peer : 0);

	return !differs || cache_site(ctx, row, cached) ? cached : NULL;
}

/* A stack stands for all of the site's drops on this CPU since the last that was sent. */
static __noinline void take_stack(void *ctx, u64 slot, struct site_count *count)
{
	struct control *control = get_control();
	struct settings *settings = get_settings();
	u32 packets = count->packets;

	if (!control || !settings)
		return;
	u64 second = bpf_ktime_get_ns() / NANOSECONDS_PER_SECOND;
	u32 age = (u32)second - count->second;

	/* Two CPUs may both renew the quotas, which lets a stack or two more through. */
	if (control->second < second) {
		control->second = second;
		control->quiet_quota = control->quiet_per_second;
		control->busy_quota = control->busy_per_second;
	}
	count->recent = (age < 32 ? count->recent >> age : 0) + (packets - count->due) + 1;
	count->second = second;

	s64 *quota = count->recent < QUIET_DROPS ? &control->quiet_quota : &control->busy_quota;
	u32 stride = count->recent >> STACK_STRIDE_SHIFT;

	/* A fixed stride could fall in step with a pattern in the traffic. */
	stride = stride / 2 + bpf_get_prandom_u32() % (stride / 2 + 1);
	count->recent += stride;
	count->due = packets + stride + 1;
	if (*quota <= 0)
		return;
	__sync_fetch_and_add(quota, -1);

	struct stack_cause cause = {
		.source = stack_source,
		.context = context_beneath(settings, 0),
		.weight = packets - count->reported,
		.detail = { slot },
	};

	if (send_kernel_stack(ctx, &cause))
		count->reported = packets;
}

SEC("tp_btf/kfree_skb")
int count_drop(u64 *ctx)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct cpu_row *row = bpf_map_lookup_elem(&cpus, &cpu);

	if (!row)
		return 0;
	row->calls++;

	struct cached_site *site = find_site(ctx, row);
	u32 slot = site ? site->slot : 0, index = cpu * max_sites + slot, packets = packets_in((void *)ctx[0]);
	struct site_count *count = site ? bpf_map_lookup_elem(&counts, &index) : NULL;

	if (!count) {
		row->uncounted += packets;
		return 0;
	}
	count->packets += packets;
	if (packets > 1)
		count->joined += packets - 1;
	if (stack_source && (s32)((u32)count->packets - count->due) >= 0)
		take_stack(ctx, slot, count);
	return 0;
}

static long rename_site(void *map, const struct site_key *key, struct site_names *site, void *context)
{
	struct net *net = (void *)site->net;

	if (!net)
		return 0;
	/* A namespace leaves the kernel's list before it gives up its inode. */
	site->net_has_ended = (u32)BPF_CORE_READ(net, net_cookie) != key->netns ||
			      BPF_CORE_READ(net, list.prev, next) != &net->list;
	if (key->ifindex && !site->net_has_ended)
		name_interface(site->interface, net, key->ifindex);
	return 0;
}

/* User space runs this before it reads the sites, since an interface may have been renamed, or a namespace ended. */
SEC("raw_tp")
int rename_sites(void *ctx)
{
	bpf_for_each_map_elem(&sites, rename_site, NULL, 0);
	return 0;
}
