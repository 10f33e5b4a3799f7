/* Times the NET_RX softirq: how long it waits once raised, and how long it runs. */
#include "histogram.h"

#define NET_RX_SOFTIRQ 3

/* Only its own CPU writes a row, and softirqs do not nest. */
struct net_rx_cpu {
	/* When NET_RX became pending, and when it began to run; 0 while it is not. */
	u64 raised;
	u64 entered;
	u64 busy_nanoseconds;
	/* Of every vector, since each runs these programs. */
	u64 softirqs;
	u64 padding[12];
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct net_rx_cpu);
} cpus SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct histogram);
} waits SEC(".maps");

/* This puts the type in the skeleton, from which user space takes its layout. */
struct net_rx_cpu net_rx_cpu_type;

static __always_inline void *own_row(void *array)
{
	u32 cpu = bpf_get_smp_processor_id();

	return bpf_map_lookup_elem(array, &cpu);
}

SEC("tp_btf/softirq_raise")
int net_rx_raised(u64 *ctx)
{
	if ((u32)ctx[0] != NET_RX_SOFTIRQ)
		return 0;
	struct net_rx_cpu *cpu = own_row(&cpus);

	/* The wait runs from the first of the raises that one run answers. */
	if (cpu && !cpu->raised)
		cpu->raised = bpf_ktime_get_ns();
	return 0;
}

SEC("tp_btf/softirq_entry")
int net_rx_entered(u64 *ctx)
{
	struct net_rx_cpu *cpu = own_row(&cpus);

	if (!cpu)
		return 0;
	cpu->softirqs++;
	if ((u32)ctx[0] != NET_RX_SOFTIRQ)
		return 0;

	/* Read before the clock, so that an interrupt's raise in between makes no negative wait. */
	u64 raised = *(volatile u64 *)&cpu->raised;
	struct histogram *histogram = own_row(&waits);

	cpu->raised = 0;
	cpu->entered = bpf_ktime_get_ns();
	if (histogram && raised && cpu->entered >= raised)
		histogram_add(histogram, cpu->entered - raised, 1, true);
	return 0;
}

SEC("tp_btf/softirq_exit")
int net_rx_left(u64 *ctx)
{
	if ((u32)ctx[0] != NET_RX_SOFTIRQ)
		return 0;
	struct net_rx_cpu *cpu = own_row(&cpus);

	if (cpu && cpu->entered) {
		cpu->busy_nanoseconds += bpf_ktime_get_ns() - cpu->entered;
		cpu->entered = 0;
	}
	return 0;
}
