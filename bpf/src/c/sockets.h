/* Sockets, as the processes that hold them see them. */
#pragma once

#include "drops_net.h"

#define IPPROTO_MPTCP 262
/* In sock.sk_userlocks. */
#define SOCK_RCVBUF_LOCK 2
#define SOCK_BINDPORT_LOCK 8

typedef struct {
	int counter;
} KERNEL_TYPE atomic_t;
struct numa_drop_counters {
	atomic_t drops0;
	atomic_t drops1;
} KERNEL_TYPE;
struct sock___held {
	atomic_t sk_drops;
	struct numa_drop_counters *sk_drop_counters;
	struct {
		atomic_t rmem_alloc;
	} KERNEL_TYPE sk_backlog;
	int sk_rcvbuf;
	u32 sk_ack_backlog;
	u32 sk_max_ack_backlog;
	u8 sk_userlocks;
	u16 sk_type;
	u16 sk_protocol;
} KERNEL_TYPE;
struct mptcp_sock {
	struct sock___held *first;
} KERNEL_TYPE;
struct socket {
	struct sock *sk;
} KERNEL_TYPE;
struct fdtable {
	unsigned int max_fds;
	struct file **fd;
} KERNEL_TYPE;
struct files_struct {
	struct fdtable *fdt;
} KERNEL_TYPE;
struct task_struct___files {
	struct files_struct *files;
} KERNEL_TYPE;

/* The file behind a descriptor, or NULL. */
static __always_inline struct file *file_of(void *task, u32 fd)
{
	struct fdtable *table = BPF_CORE_READ((struct task_struct___files *)task, files, fdt);
	struct file *held = NULL;

	if (fd < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&held, sizeof(held), BPF_CORE_READ(table, fd) + fd);
	return held;
}

/* Go listens by Multipath TCP, and the first subflow is then the socket that queues and drops. */
static __always_inline struct sock___held *receiving_sock(struct socket *socket)
{
	struct sock___held *sk = (void *)BPF_CORE_READ(socket, sk);

	if (bpf_core_type_exists(struct mptcp_sock) && BPF_CORE_READ(sk, sk_protocol) == IPPROTO_MPTCP)
		return BPF_CORE_READ((struct mptcp_sock *)sk, first);
	return sk;
}

/* From Linux 6.18, UDP and raw sockets count their drops apart for each of two NUMA nodes. */
static __always_inline u32 socket_drops(struct sock___held *sk)
{
	struct numa_drop_counters *apart =
		bpf_core_field_exists(sk->sk_drop_counters) ? BPF_CORE_READ(sk, sk_drop_counters) : NULL;

	if (apart)
		return BPF_CORE_READ(apart, drops0.counter) + BPF_CORE_READ(apart, drops1.counter);
	return BPF_CORE_READ(sk, sk_drops.counter);
}
