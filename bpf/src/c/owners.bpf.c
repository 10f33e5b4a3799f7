/* Lists who holds the sockets that may have lost packets, in every network namespace at once. */
#include "sockets.h"

#define SOCK_RAW 3
#define MAX_GENERATIONS 4

struct nsproxy {
	struct net *net_ns;
} KERNEL_TYPE;
struct task_struct___owners {
	u64 start_time;
	u64 self_exec_id;
	u64 parent_exec_id;
	struct task_struct___owners *real_parent;
	struct nsproxy *nsproxy;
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
	u64 file;
	u64 cgroup;
	u64 process_start;
	u32 netns_inode;
	u32 netns_cookie;
	u32 process;
	u32 drops;
	u8 comm[COMM_BYTES];
	u16 port;
	u16 protocol;
	u8 is_listening;
	u8 chose_its_port;
	u8 is_target;
	u8 padding;
};

/* This puts the type in the skeleton, from which user space takes its size. */
struct socket_record socket_record_type;

/*
 * A fork has its parent's descriptors, and the name of the thread that made it, until an exec that
 * may be slow or never come. So it goes by its parent while both have the descriptor. An exec raises
 * self_exec_id only after it has closed descriptors and changed the name.
 */
static __always_inline struct task_struct *holder_of(struct task_struct___owners *task, u32 fd, struct file *file)
{
	for (int i = 0; i < MAX_GENERATIONS; i++) {
		struct task_struct___owners *parent = BPF_CORE_READ(task, real_parent);

		if (BPF_CORE_READ(task, self_exec_id) != BPF_CORE_READ(task, parent_exec_id) || file_of(parent, fd) != file)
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
	struct sock___held *more = (void *)sk;

	if (!sk || !is_inet(sk) || more->sk_type == SOCK_RAW)
		return 0;
	struct socket_record record = {
		.drops = socket_drops(receiving_sock(socket)),
		.is_listening = sk->__sk_common.skc_state == TCP_LISTEN,
	};

	record.protocol = more->sk_protocol == IPPROTO_MPTCP ? IPPROTO_TCP : more->sk_protocol;
	/* A listener stands for the connections that it has accepted. */
	if (!record.drops && !record.is_listening)
		return 0;
	struct task_struct *holder = holder_of((void *)task, ctx->fd, file);

	record.inode = file->f_inode->i_ino;
	record.file = address_of(file);
	record.cgroup = task_cgroup_id(settings, holder);
	record.process_start = BPF_CORE_READ((struct task_struct___owners *)holder, start_time);
	record.netns_inode = sk->__sk_common.skc_net.net->ns.inum;
	record.netns_cookie = sk->__sk_common.skc_net.net->net_cookie;
	record.port = sk->__sk_common.skc_num;
	record.chose_its_port = (BPF_CORE_READ_BITFIELD_PROBED(more, sk_userlocks) & SOCK_BINDPORT_LOCK) != 0;
	record.process = task->tgid;
	record.is_target = matches_targets(task);
	bpf_core_read(record.comm, COMM_BYTES, &holder->comm);
	/* An exec may have closed it meanwhile, and then the name is a stranger's. */
	if (file_of(task, ctx->fd) == file)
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
