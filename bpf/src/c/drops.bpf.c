/* Counts dropped packets by reason, function and victim, and sends the stacks of a share of them. */
#include "drops_net.h"
#include "stack.h"

#define MAX_SITES 2048
/* The last sites are kept for drops without their place, so that no reason goes uncounted. */
#define RESERVED_SITES 256
#define FUNCTION_BYTES 64
#define CACHED_SITES 4
#define BPF_MAP_TYPE_QUEUE 22
/* A site sends a stack for about each eighth of its recent drops. */
#define STACK_STRIDE_SHIFT 3
/* A site with fewer recent drops is quiet. Quiet sites have a stack quota of their own. */
#define QUIET_DROPS 16
#define NANOSECONDS_PER_SECOND 1000000000ULL

enum packet_path { PATH_UNKNOWN, PATH_RX, PATH_TX };

/* Where and why packets are dropped. Addresses and ids are cut to 32 bits, for a faster hash. */
struct site_key {
	u32 location;
	u32 reason;
	/* The namespace's cookie: unlike its inode, it is never used again. */
	u32 netns;
	u32 ifindex;
	u32 cgroup;
	u16 path;
	u16 overflow;
} __attribute__((aligned(8)));

/* A site's names, taken at its first drop, while the device is sure to exist. */
struct site_names {
	/* The site's place in each CPU's part of `counts`. */
	u64 slot;
	u64 cgroup;
	u64 netns_inode;
	u8 interface[IFNAMSIZ];
	u8 function[FUNCTION_BYTES];
};

/* One CPU's. The kernel never nests this program on a CPU, so plain additions are safe. */
struct site_count {
	u64 packets;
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
	u64 padding[13];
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
	/* In 256ths: makes up for the time that the program is detached. */
	u64 weight_scale;
	u64 sites_added;
	u64 sites_removed;
	/* Slots from this one on have never been used. */
	u64 fresh_slot;
};

const volatile bool has_rx_socket;
/* 0 for no stacks. */
const volatile u32 stack_source;

/* MAX_SITES for each CPU. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, MAX_SITES);
	__type(key, u32);
	__type(value, struct site_count);
} counts SEC(".maps");

/* Slots that user space has emptied for new sites. */
struct {
	__uint(type, BPF_MAP_TYPE_QUEUE);
	__uint(max_entries, MAX_SITES);
	__type(value, u64);
} free_slots SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAX_SITES);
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

struct victim {
	/* A struct net, for probed reads. */
	u64 net;
	u64 cgroup;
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
}

/*
 * The receiving socket, where the tracepoint names it, is the surest witness. Next comes the device.
 * Until the IP layer has the packet, skb->sk is still the sender's, so it serves only without one.
 */
static __always_inline void find_victim(u64 *ctx, struct cpu_row *row, struct site_key *key,
					struct victim *victim)
{
	struct sk_buff *skb = (void *)ctx[0];
	struct net_device *dev = skb->dev;
	u32 arrived_by = skb->skb_iif;

	key->ifindex = arrived_by;
	key->path = arrived_by ? PATH_RX : PATH_UNKNOWN;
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
	if (dev && is_device(dev)) {
		set_namespace(key, victim, dev->nd_net.net);
		key->ifindex = dev->ifindex;
		if (arrived_by ? arrived_by != key->ifindex : skb->sk != NULL)
			key->path = PATH_TX;
		return;
	}
	struct sock *owner = skb->sk;

	if (owner && is_inet(owner)) {
		set_socket(key, victim, owner);
		if (!arrived_by)
			key->path = PATH_TX;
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

static __noinline struct site_names *add_site(struct site_key *key, struct victim *victim, u64 location)
{
	static const char symbol_format[] = "%ps";
	struct control *control = get_control();
	struct site_names site = {}, *known;

	if (!control)
		return NULL;
	if (control->sites_added - control->sites_removed >= MAX_SITES - RESERVED_SITES) {
		key->netns = key->ifindex = key->cgroup = 0;
		key->overflow = true;
		known = bpf_map_lookup_elem(&sites, key);
		if (known)
			return known;
	} else if (victim->net) {
		struct net *net = (void *)victim->net;

		site.cgroup = victim->cgroup;
		site.netns_inode = BPF_CORE_READ(net, ns.inum);
		name_interface(site.interface, net, key->ifindex);
	}
	if (bpf_map_pop_elem(&free_slots, &site.slot))
		site.slot = __sync_fetch_and_add(&control->fresh_slot, 1);
	if (site.slot >= MAX_SITES)
		return NULL;
	/* The call may be a function's last instruction, and its return address the next one's first. */
	location -= 1;
	bpf_snprintf((char *)site.function, sizeof(site.function), symbol_format, &location, sizeof(location));
	/* Another CPU may have added the site meanwhile. */
	if (bpf_map_update_elem(&sites, key, &site, BPF_NOEXIST))
		bpf_map_push_elem(&free_slots, &site.slot, 0);
	else
		__sync_fetch_and_add(&control->sites_added, 1);
	return bpf_map_lookup_elem(&sites, key);
}

/* This CPU's count for a site, which is added if it is new. NULL if there is no room. */
static __always_inline struct site_count *find_count(u32 cpu, struct cpu_row *row, struct site_key *key,
						     struct victim *victim, u64 location)
{
	struct cached_site *cached = &row->cache[(key->reason ^ key->netns) % CACHED_SITES];
	u64 words[3];

	__builtin_memcpy(words, key, sizeof(words));
	if ((cached->key[0] ^ words[0]) | (cached->key[1] ^ words[1]) | (cached->key[2] ^ words[2])) {
		struct site_names *site = bpf_map_lookup_elem(&sites, key) ?: add_site(key, victim, location);

		if (!site)
			return NULL;
		/* A site that went to overflow has a changed key, and so is never found here. */
		__builtin_memcpy(cached->key, key, sizeof(*key));
		cached->slot = site->slot;
	}
	u32 index = cpu * MAX_SITES + cached->slot;

	return bpf_map_lookup_elem(&counts, &index);
}

/* A stack stands for all of the site's drops on this CPU since the last that was sent. */
static __noinline void take_stack(void *ctx, const struct site_key *key, struct site_count *count)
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
		.weight = ((packets - count->reported) * control->weight_scale + 128) >> 8,
	};

	__builtin_memcpy(cause.detail, key, sizeof(*key));
	if (send_kernel_stack(ctx, &cause))
		count->reported = packets;
}

SEC("tp_btf/kfree_skb")
int count_drop(u64 *ctx)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct cpu_row *row = bpf_map_lookup_elem(&cpus, &cpu);
	struct site_key key = { .location = ctx[1], .reason = ctx[2] };
	struct victim victim = {};

	if (!row)
		return 0;
	row->calls++;
	find_victim(ctx, row, &key, &victim);

	struct site_count *count = find_count(cpu, row, &key, &victim, ctx[1]);
	u32 packets = packets_in((void *)ctx[0]);

	if (!count) {
		row->uncounted += packets;
		return 0;
	}
	count->packets += packets;
	if (stack_source && (s32)((u32)count->packets - count->due) >= 0)
		take_stack(ctx, &key, count);
	return 0;
}
