// Gives every collector something to report: it computes, sleeps, and calls one function that does
// both. It ends by itself after five minutes.
//
// build released: gcc -g -O1 -Wall -Werror -o $OUT $SRC
#include <unistd.h>

static volatile long sink;

__attribute__((noipa)) void compute(void)
{
	for (long i = 0; i < 100000; i++)
		sink += i;
}

__attribute__((noipa)) void serve_request(long number)
{
	compute();
	if (number % 2)
		usleep(3000);
}

int main(void)
{
	alarm(300);
	for (long number = 0;; number++)
		serve_request(number);
}
