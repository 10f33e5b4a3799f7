// A UDP server with a reader among other threads: collector PORT MICROSECONDS [spin]
// The reader spends that long in parse_record for each packet, asleep if it is negative, and takes a lock in
// append_to_journal. The main thread holds that lock from a line of input until the next.
// Ten threads sleep, and with `spin` one more computes.
// build collector: gcc -Wall -Werror -O2 -pthread -o $OUT $SRC
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t journal = PTHREAD_MUTEX_INITIALIZER;
static volatile long records, work;
static long microseconds;

static long cpu_microseconds(void)
{
	struct timespec time;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

__attribute__((noinline)) static void parse_record(void)
{
	if (microseconds < 0)
		usleep(-microseconds);
	for (long end = cpu_microseconds() + microseconds; microseconds && cpu_microseconds() < end;)
		for (int i = 0; i < 20000; i++)
			work++;
}

__attribute__((noinline)) static void append_to_journal(void)
{
	pthread_mutex_lock(&journal);
	records++;
	pthread_mutex_unlock(&journal);
	records++;
}

static void *read_packets(void *server)
{
	char packet[2048];

	while (recv(*(int *)server, packet, sizeof(packet), 0) >= 0) {
		parse_record();
		append_to_journal();
	}
	return NULL;
}

static void *wait_for_work(void *unused)
{
	for (;;)
		pause();
	return unused;
}

static void *compact(void *unused)
{
	for (volatile long rounds = 0;;)
		rounds++;
	return unused;
}

int main(int argc, char **argv)
{
	struct sockaddr_in own = { AF_INET, htons(atoi(argv[1])) };
	int server = socket(AF_INET, SOCK_DGRAM, 0);
	pthread_t thread;
	char line[16];

	microseconds = atol(argv[2]);
	if (bind(server, (void *)&own, sizeof(own)))
		return perror("bind"), 1;
	for (int i = 0; i < 10; i++)
		pthread_create(&thread, NULL, wait_for_work, NULL);
	if (argc > 3)
		pthread_create(&thread, NULL, compact, NULL);
	pthread_create(&thread, NULL, read_packets, &server);
	puts("ready");
	fflush(stdout);
	while (fgets(line, sizeof(line), stdin)) {
		pthread_mutex_lock(&journal);
		if (!fgets(line, sizeof(line), stdin))
			break;
		pthread_mutex_unlock(&journal);
	}
	return 0;
}
