// long_names SECONDS: spends CPU time under ever new stacks of 300 frames, whose names are long.
//
// build long_names: gcc -O1 -Wall -Werror -fno-optimize-sibling-calls -o $OUT $SRC
#include <stdlib.h>
#include <time.h>

#define THRICE(text) text text text
#define LONG(name) __asm__(name THRICE(THRICE("_of_a_template_instance")))

static volatile long sink;
void left(int depth) LONG("left"), right(int depth) LONG("right");

static inline __attribute__((always_inline)) void descend(int depth)
{
	if (depth)
		(rand() % 2 ? left : right)(depth - 1);
	for (int round = 0; !depth && round < 100000; round++)
		sink++;
}

__attribute__((noipa)) void left(int depth)
{
	descend(depth);
}

__attribute__((noipa)) void right(int depth)
{
	descend(depth);
}

int main(int count, char **arguments)
{
	while (clock() < atof(arguments[1]) * CLOCKS_PER_SEC)
		left(300);
}
