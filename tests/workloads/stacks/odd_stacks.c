// Stacks that unwind data alone does not lead through: odd_stacks SCENE MILLISECONDS.
// Each scene prints `ready` once it is set up, and waits for a line or the end of its input.
// build odd_stacks: gcc -Wall -Werror -O2 -fomit-frame-pointer -fno-optimize-sibling-calls -o $OUT $SRC
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#define PAGE 4096
#define MOVED __attribute__((noipa, section("moved")))

static volatile unsigned long sink;
static long milliseconds;

static inline __attribute__((always_inline)) void spin(void)
{
	for (int i = 0; i < 1000000; i++)
		sink += i;
}

__attribute__((noipa)) void leaf(void)
{
	spin();
}

__attribute__((noipa)) void repeat(void (*work)(void))
{
	puts("ready");
	fflush(stdout);
	getchar();
	for (clock_t end = clock() + milliseconds * 1000; clock() < end;)
		work();
}

// Whole pages of code.
__asm__(".pushsection moved,\"ax\",@progbits\n.balign 4096\n.subsection 1\n.balign 4096\n.popsection");
extern char __start_moved[];

MOVED void moved_leaf(void)
{
	spin();
}

MOVED void moved_caller(void)
{
	moved_leaf();
}

static void *generate(void *where, const void *code, size_t bytes)
{
	char *page = mmap(where, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (where ? MAP_FIXED : 0), -1, 0);

	memcpy(page, code, bytes);
	mprotect(page, PAGE, PROT_READ | PROT_EXEC);
	return page;
}

static void (*stub)(void (*)(void));

__attribute__((noipa)) void through_stub(void)
{
	stub(leaf);
}

// It has no unwind data, aligns its stack, and keeps the former stack pointer at the new frame pointer.
void aligned(void);
__asm__(".text\n.type aligned, @function\naligned:\n"
	"push %rbp; mov %rsp, %rax; sub $8, %rsp; and $-256, %rsp; mov %rax, (%rsp); mov %rsp, %rbp; sub $64, %rsp\n"
	"mov $3000000, %ecx\n1: dec %ecx; jnz 1b\n"
	"mov %rbp, %rsp; pop %rsp; pop %rbp; ret\n.size aligned, . - aligned");

__attribute__((noipa)) void fiber(void)
{
	repeat(leaf);
	exit(0);
}

__attribute__((noipa)) void large(void)
{
	volatile char buffer[200000];

	buffer[0] = 0;
	leaf();
	sink += buffer[0];
}

int main(int count, char **arguments)
{
	static char stack[1 << 18] __attribute__((aligned(16))), copy[PAGE];
	static ucontext_t context;
	const char *scene = arguments[1];

	milliseconds = atol(arguments[2]);
	if (!strcmp(scene, "moved")) {
		generate(__start_moved, memcpy(copy, __start_moved, PAGE), PAGE);
		repeat(moved_caller);
	} else if (!strcmp(scene, "stub")) {
		// sub $8, %rsp; xor %eax, %eax; call *%rdi; add $8, %rsp; ret
		stub = generate(NULL, "\x48\x83\xec\x08\x31\xc0\xff\xd7\x48\x83\xc4\x08\xc3", 13);
		repeat(through_stub);
	} else if (!strcmp(scene, "aligned")) {
		repeat(aligned);
	} else if (!strcmp(scene, "large")) {
		repeat(large);
	} else if (!strcmp(scene, "context")) {
		getcontext(&context);
		context.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) };
		makecontext(&context, fiber, 0);
		setcontext(&context);
	} else if (!strcmp(scene, "null")) {
		__asm__ volatile("mov %0, %%rsp; push $0; jmp fiber" ::"r"(stack + sizeof(stack)));
	} else {
		// Pages of a file that has a name, and of one that has none.
		int files[] = { fileno(tmpfile()), memfd_create("code", 0) };

		for (int i = 0; i < 10000; i++)
			mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, files[i / 5000], 0);
		repeat(leaf);
	}
	return 0;
}
