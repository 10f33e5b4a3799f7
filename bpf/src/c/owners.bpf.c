/* Lists who holds the sockets that may have lost packets, in every network namespace at once. */
#include "drops_net.h"

#define SOCK_RAW 3
#define IPPROTO_MPTCP 262
#define SOCK_BINDPORT_LOCK 8
#define MAX_GENERATIONS 4

typedef struct {
	int counter;
} KERNEL_TYPE atomic_t;
struct numa_drop_counters {
	atomic_t drops0;
	atomic_t drops1;
} KERNEL_TYPE;
struct sock___owners {
	atomic_t sk_drops;
	struct numa_drop_counters *sk_drop_counters;
	u8 sk_userlocks;
	u16 sk_type;
	u16 sk_protocol;
} KERNEL_TYPE;
struct mptcp_sock {
	struct sock___owners *first;
} KERNEL_TYPE;
struct socket {
	struct sock *sk;
} KERNEL_TYPE;
struct inode {
	unsigned long i_ino;
} KERNEL_TYPE;
struct file {
	struct inode *f_inode;
} KERNEL_TYPE;
struct fdtable {
	unsigned int max_fds;
	struct file **fd;
} KERNEL_TYPE;
struct files_struct {
	struct fdtable *fdt;
} KERNEL_TYPE;
struct nsproxy {
	struct net *net_ns;
} KERNEL_TYPE;
struct task_struct___owners {
	u64 start_time;
	u64 self_exec_id;
	u64 parent_exec_id;
	struct task_struct___owners *real_parent;
	struct files_struct *files;
	struct nsproxy *nsproxy;
} KERNEL_TYPE;
struct bpf_iter_meta {
	struct seq_file *seq;
} KERNEL_TYPE;
struct bpf_iter__task {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
} KERNEL_TYPE;
struct bpf_iter__task_file {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
	u32 fd;
	struct file *file;
} KERNEL_TYPE;

/* One descriptor of one process. */
struct socket_record {
	u64 inode;
	u64 cgroup;
	u64 process_start;
	u32 netns_inode;
	u32 process;
	u32 drops;
	u8 comm[COMM_BYTES];
	u16 port;
	u16 protocol;
	u8 is_listening;
	u8 chose_its_port;
	u8 is_target;
	u8 padding[5];
};

/* This puts the type in the skeleton, from which user space takes its size. */
struct socket_record socket_record_type;

/* From Linux 6.18, UDP and raw sockets count their drops apart for each of two NUMA nodes. */
static __always_inline u32 socket_drops(struct sock___owners *sk)
{
	if (bpf_core_field_exists(sk->sk_drop_counters) && sk->sk_drop_counters)
		return sk->sk_drop_counters->drops0.counter + sk->sk_drop_counters->drops1.counter;
	return sk->sk_drops.counter;
}

static __always_inline bool holds(struct task_struct___owners *task, u32 fd, struct file *file)
{
	struct fdtable *table = BPF_CORE_READ(task, files, fdt);
	struct file *held = NULL;

	if (fd < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&held, sizeof(held), BPF_CORE_READ(table, fd) + fd);
	return held == file;
}

/*
 * A fork has its parent's descriptors, and the name of the thread that made it, until an exec that
 * may be slow or never come. So it goes by its parent while both have the descriptor. An exec raises
 * self_exec_id only after it has closed descriptors and changed the name.
 */
static __always_inline struct task_struct *holder_of(struct task_struct___owners *task, u32 fd, struct file *file)
{
	for (int i = 0; i < MAX_GENERATIONS; i++) {
		struct task_struct___owners *parent = BPF_CORE_READ(task, real_parent);

		if (BPF_CORE_READ(task, self_exec_id) != BPF_CORE_READ(task, parent_exec_id) || !holds(parent, fd, file))
			break;
		task = parent;
	}
	return BPF_CORE_READ((struct task_struct *)task, group_leader);
}

SEC("iter/task_file")
int list_sockets(struct bpf_iter__task_file *ctx)
{
	struct settings *settings = get_settings();
	struct task_struct *task = ctx->task;
	struct file *file = ctx->file;

	if (!settings || !task || !file)
		return 0;
	struct socket *socket = bpf_sock_from_file(file);
	struct sock *sk = socket ? socket->sk : NULL;
	struct sock___owners *more = (void *)sk;

	if (!sk || !is_inet(sk) || more->sk_type == SOCK_RAW)
		return 0;
	struct socket_record record = {
		.drops = socket_drops(more),
		.is_listening = sk->__sk_common.skc_state == TCP_LISTEN,
	};

	/* Go listens by Multipath TCP, and the first subflow is then the socket that drops. */
	record.protocol = more->sk_protocol;
	if (bpf_core_type_exists(struct mptcp_sock) && record.protocol == IPPROTO_MPTCP) {
		struct mptcp_sock *multipath = (void *)BPF_CORE_READ(socket, sk);

		record.drops = BPF_CORE_READ(multipath, first, sk_drops.counter);
		record.protocol = IPPROTO_TCP;
	}
	/* A listener stands for the connections that it has accepted. */
	if (!record.drops && !record.is_listening)
		return 0;
	struct task_struct *holder = holder_of((void *)task, ctx->fd, file);

	record.inode = file->f_inode->i_ino;
	record.cgroup = task_cgroup_id(settings, holder);
	record.process_start = BPF_CORE_READ((struct task_struct___owners *)holder, start_time);
	record.netns_inode = sk->__sk_common.skc_net.net->ns.inum;
	record.port = sk->__sk_common.skc_num;
	record.chose_its_port = (BPF_CORE_READ_BITFIELD_PROBED(more, sk_userlocks) & SOCK_BINDPORT_LOCK) != 0;
	record.process = task->tgid;
	record.is_target = matches_targets(task);
	bpf_core_read(record.comm, COMM_BYTES, &holder->comm);
	/* An exec may have closed it meanwhile, and then the name is a stranger's. */
	if (holds((void *)task, ctx->fd, file))
		bpf_seq_write(ctx->meta->seq, &record, sizeof(record));
	return 0;
}

/* Each target thread's network namespace and process. The walk of descriptors leaves out threads that share them. */
SEC("iter/task")
int list_targets(struct bpf_iter__task *ctx)
{
	struct task_struct *task = ctx->task;

	if (!task || !matches_targets(task))
		return 0;
	u32 record[] = { ((struct task_struct___owners *)task)->nsproxy->net_ns->ns.inum, task->tgid };

	/* A task that has ended is in no namespace. */
	if (record[0])
		bpf_seq_write(ctx->meta->seq, record, sizeof(record));
	return 0;
}
