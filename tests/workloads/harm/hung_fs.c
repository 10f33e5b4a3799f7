// hung_fs FILE FOLDER ARGUMENT...: serves FILE as FOLDER/program, in a mount namespace of its own, and runs it.
// After SIGUSR1 it takes each request and never answers, which not even SIGKILL frees a caller from.
//
// build hung_fs: gcc -O2 -Wall -Werror -o $OUT $SRC
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static volatile sig_atomic_t is_hung;
static int device, file;
static struct stat about;
static _Alignas(8) char request[1 << 18], data[1 << 18];

static void hang(int signal)
{
	is_hung = write(1, "hung\n", 5);
}

static struct fuse_attr attributes(unsigned long node)
{
	return (struct fuse_attr){
		.ino = node, .size = about.st_size, .nlink = 1, .mode = 0755 | (node == FUSE_ROOT_ID ? S_IFDIR : S_IFREG)
	};
}

static void reply(int error, const void *body, size_t size)
{
	struct fuse_out_header head = { sizeof(head) + size, -error, ((struct fuse_in_header *)request)->unique };

	if (writev(device, (struct iovec[]){ { &head, sizeof(head) }, { (void *)body, size } }, 2) < 0)
		perror("reply");
}

#define REPLY(type, ...) reply(0, &(struct type){ __VA_ARGS__ }, sizeof(struct type))

static void answer(struct fuse_in_header *head)
{
	struct fuse_read_in *range = (void *)(head + 1);

	switch (head->opcode) {
	case FUSE_INIT:
		return REPLY(fuse_init_out, .major = 7, .minor = 31, .max_write = 4096, .max_readahead = 1 << 17);
	case FUSE_LOOKUP:
		if (strcmp((char *)(head + 1), "program"))
			return reply(ENOENT, NULL, 0);
		return REPLY(fuse_entry_out, .nodeid = 2, .attr = attributes(2));
	case FUSE_GETATTR:
		return REPLY(fuse_attr_out, .attr = attributes(head->nodeid));
	case FUSE_OPEN:
		return REPLY(fuse_open_out, .open_flags = FOPEN_KEEP_CACHE);
	case FUSE_READ:
		return reply(0, data, pread(file, data, range->size, range->offset));
	case FUSE_FLUSH:
	case FUSE_RELEASE:
		return reply(0, NULL, 0);
	case FUSE_FORGET:
	case FUSE_BATCH_FORGET:
		return;
	}
	reply(ENOSYS, NULL, 0);
}

// Reads the program first, so that it runs on from the page cache.
static int run(char **arguments)
{
	int own = chdir(arguments[0]) ? -1 : open("program", O_RDONLY | O_CLOEXEC);

	while (read(own, data, sizeof(data)) > 0)
		;
	return execv("program", arguments);
}

int main(int count, char **arguments)
{
	char options[64];

	file = open(arguments[1], O_RDONLY | O_CLOEXEC);
	device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
	snprintf(options, sizeof(options), "fd=%d,rootmode=40000,user_id=0,group_id=0", device);
	if (fstat(file, &about) || unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	    mount("hung", arguments[2], "fuse", 0, options))
		return perror("mounting"), 1;
	signal(SIGUSR1, hang);
	if (!fork()) {
		close(device);
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		return run(arguments + 2);
	}
	alarm(600);
	while (read(device, request, sizeof(request)) > 0)
		if (!is_hung)
			answer((void *)request);
}
