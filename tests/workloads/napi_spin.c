// Asks the kernel to let a NAPI's thread poll without pause, and prints whether it agreed: napi_spin NAPI_ID
// build napi_spin: gcc -Wall -Werror -O2 -o $OUT $SRC
#include <linux/genetlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

// From linux/netdev.h, which older systems lack.
enum { NAPI_SET = 14, NAPI_ID = 2, NAPI_THREADED = 8, BUSY_POLL = 2 };

struct message {
	struct nlmsghdr header;
	struct genlmsghdr generic;
	char attributes[4096];
};

static void add(struct message *message, int type, const void *value, int bytes)
{
	struct nlattr *attribute = (void *)((char *)message + message->header.nlmsg_len);

	*attribute = (struct nlattr){ NLA_HDRLEN + bytes, type };
	memcpy(attribute + 1, value, bytes);
	message->header.nlmsg_len += NLA_ALIGN(attribute->nla_len);
}

// Replaces the request by its answer, and returns the kernel's error.
static int ask(struct message *message)
{
	int kernel = socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC), error;

	if (send(kernel, message, message->header.nlmsg_len, 0) < 0 || recv(kernel, message, sizeof(*message), 0) < 0) {
		perror("netlink");
		exit(1);
	}
	memcpy(&error, &message->generic, sizeof(error));
	return message->header.nlmsg_type == NLMSG_ERROR ? error : 0;
}

int main(int count, char **arguments)
{
	static struct message find = { { NLMSG_LENGTH(GENL_HDRLEN), GENL_ID_CTRL, NLM_F_REQUEST }, { CTRL_CMD_GETFAMILY, 1 } };
	static struct message set = { { NLMSG_LENGTH(GENL_HDRLEN), 0, NLM_F_REQUEST | NLM_F_ACK }, { NAPI_SET, 1 } };
	unsigned int id = atoi(arguments[1]), mode = BUSY_POLL;

	add(&find, CTRL_ATTR_FAMILY_NAME, "netdev", sizeof("netdev"));
	int error = ask(&find);

	for (struct nlattr *one = (void *)find.attributes; !error && one->nla_len; one = (void *)one + NLA_ALIGN(one->nla_len)) {
		if (one->nla_type == CTRL_ATTR_FAMILY_ID)
			memcpy(&set.header.nlmsg_type, one + 1, sizeof(set.header.nlmsg_type));
	}
	add(&set, NAPI_ID, &id, sizeof(id));
	add(&set, NAPI_THREADED, &mode, sizeof(mode));
	error = error ?: ask(&set);
	puts(error ? strerror(-error) : "spinning");
	return 0;
}
