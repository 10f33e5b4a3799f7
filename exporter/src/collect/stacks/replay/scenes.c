/*
 * The workload of stacks.json.gz. It has no C library, so the recording holds nothing but this file's
 * code. Each scene names its thread while it spins, which tells what the stack must be.
 * With -DSECOND it is the program that the first one's child runs, at the same addresses.
 */
#include <asm/unistd.h>

#define KEEP __attribute__((noinline, noclone))
/* Keeps a call from becoming a jump. */
#define AFTER_CALL() asm volatile("" ::: "memory")
#define PR_SET_NAME 15
#define ROUNDS 20000000

static inline __attribute__((always_inline)) long call(long number, long a, long b, long c, long d)
{
	register long r10 asm("r10") = d, r8 asm("r8") = -1, r9 asm("r9") = 0;

	asm volatile("syscall"
		     : "+a"(number)
		     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
		     : "rcx", "r11", "memory");
	return number;
}

#define SCENE(name, work)                                          \
	do {                                                       \
		call(__NR_prctl, PR_SET_NAME, (long)name, 0, 0);      \
		work;                                              \
		call(__NR_prctl, PR_SET_NAME, (long)"between", 0, 0); \
	} while (0)
#define SPIN() for (long left = ROUNDS; left; left--) asm volatile("dec %%rax; dec %%rax" ::: "rax")

#ifdef SECOND
KEEP void successor(void)
{
	SCENE("successor", SPIN());
}

KEEP void play(char **arguments)
{
	successor();
	AFTER_CALL();
}
#else
KEEP void leaf(const char *scene)
{
	SCENE(scene, SPIN());
}

static inline __attribute__((always_inline)) void inlined(void)
{
	leaf("chain");
	AFTER_CALL();
}

KEEP void outer(void)
{
	volatile char frame[600];

	frame[0] = 0;
	inlined();
	frame[1] = frame[0];
}

KEEP void descend(int depth)
{
	volatile char frame[1000];

	frame[0] = 0;
	depth ? descend(depth - 1) : leaf("deep");
	frame[1] = frame[0];
}

KEEP void in_kernel(void)
{
	SCENE("kernel", for (int left = 100000; left; left--) call(__NR_getppid, 0, 0, 0, 0));
}

/* It has a frame of its own and no unwind data. */
void bare(const char *scene);
asm(".text; .type bare, @function; bare: push %rbx; sub $32, %rsp; call leaf; add $32, %rsp; pop %rbx; ret;"
    ".size bare, . - bare");

KEEP void run_generated(void)
{
	/* push %rbp; xor %ebp, %ebp; 1: dec %rdi; jnz 1b; pop %rbp; ret */
	static const volatile char code[] = "\x55\x31\xed\x48\xff\xcf\x75\xfb\x5d\xc3";
	/* Readable, writable and executable; private, anonymous and at this address. */
	char *page = (char *)call(__NR_mmap, 0x70000000, 4096, 7, 0x32);

	for (unsigned i = 0; i < sizeof(code); i++)
		page[i] = code[i];
	SCENE("generated", ((void (*)(long))page)(2 * ROUNDS));
}

KEEP void fork_and_exec(char **arguments)
{
	if (call(__NR_fork, 0, 0, 0, 0) == 0) {
		leaf("child");
		call(__NR_execve, (long)arguments[1], (long)arguments, 0, 0);
	}
	call(__NR_wait4, -1, 0, 0, 0);
}

KEEP void play(char **arguments)
{
	outer();
	descend(20);
	in_kernel();
	bare("bare");
	run_generated();
	fork_and_exec(arguments);
	AFTER_CALL();
}
#endif

asm(".text; .globl _start; .type _start, @function; _start: .cfi_startproc; .cfi_undefined rip;"
    "xor %ebp, %ebp; lea 8(%rsp), %rdi; call play; xor %edi, %edi; mov $60, %eax; syscall;"
    ".cfi_endproc; .size _start, . - _start");
