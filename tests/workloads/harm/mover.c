// Moves `moved` to anonymous memory as it starts, as programs do for huge pages. For each line of input it then
// calls `moved` and `staying` 100 times. The covert build does not show in its headers what it will do.
//
// build mover: gcc -O2 -Wall -Werror -no-pie -DSPAN=0x200000 -o $OUT $SRC
// build mover_linked: gcc -O2 -Wall -Werror -no-pie -DSPAN=0x1000 -Wl,-z,max-page-size=0x200000 -o $OUT $SRC
// build mover_covert: gcc -O2 -Wall -Werror -no-pie -DSPAN=0x1000 -o $OUT $SRC
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define TEXT(value) #value
#define ALIGN(span) ".balign " TEXT(span) "\n"

__asm__(".section movable,\"ax\"\n" ALIGN(SPAN) ".subsection 9\n" ALIGN(SPAN) ".text");
extern char __start_movable[];
static volatile long sink;

__attribute__((noipa, section("movable"))) void moved(void)
{
	sink++;
}

__attribute__((noipa)) void staying(void)
{
	sink--;
}

int main(void)
{
	void *copy = mmap(NULL, SPAN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char line[16];

	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
	memcpy(copy, __start_movable, SPAN);
	if (mprotect(copy, SPAN, PROT_READ | PROT_EXEC) ||
	    mremap(copy, SPAN, SPAN, MREMAP_MAYMOVE | MREMAP_FIXED, __start_movable) == MAP_FAILED)
		return 1;
	setlinebuf(stdout);
	for (int round = 1; fgets(line, sizeof(line), stdin); round++) {
		for (int call = 0; call < 100; call++)
			moved(), staying();
		printf("round %d.\n", round);
	}
}
