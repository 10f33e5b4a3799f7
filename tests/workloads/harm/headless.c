// Its main thread ends at once. For each line of input, the other thread then calls `work` 100 times.
//
// build headless: gcc -O2 -Wall -Werror -pthread -o $OUT $SRC
#include <pthread.h>
#include <stdio.h>

static pthread_t main_thread;
static volatile long sink;

__attribute__((noipa)) void work(void)
{
	sink++;
}

static void *serve(void *unused)
{
	pthread_join(main_thread, 0);
	for (int round = 0; printf("round %d.\n", round), fflush(stdout), getchar() != EOF; round++)
		for (int call = 0; call < 100; call++)
			work();
	return 0;
}

int main(void)
{
	pthread_t thread;

	main_thread = pthread_self();
	pthread_create(&thread, 0, serve, 0);
	pthread_exit(0);
}
