// Calls with known arguments, results and names; spans; and USDT sites.
// build shop_probes: g++ -O2 -Wall -Werror -pthread -o $OUT $SRC
//
// Usage: shop_probes ACTION. With `wait`, it does `orders` at each line of input, and answers "done".
#define _SDT_HAS_SEMAPHORES 1
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sdt.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>

#define PROBED __attribute__((noipa))
#define SEMAPHORE(name) __attribute__((section(".probes"), used)) volatile unsigned short shop_##name##_semaphore

static volatile long sink;

extern "C" {
SEMAPHORE(order__start);
SEMAPHORE(order__done);
SEMAPHORE(cache__miss);

PROBED int find_user(int id, const char *table) { return id < 0 ? -1 : id % 3 == 0 ? -ENOENT : table[0] == 'u' ? 0 : 7; }
PROBED long measure(long size) { return size < 0 ? -EIO : size; }
PROBED void enqueue(long job) { sink = job; }
PROBED void dequeue(long, long job) { sink = job; }
PROBED void step_one() { sink = 1; }
PROBED void step_two() { sink = 2; }

// Each ends in a jump: to another file, and through a pointer.
PROBED int nap(unsigned microseconds) { return usleep(microseconds); }
PROBED int dispatch(int (*work)(unsigned), unsigned argument) { return work(argument); }
static PROBED int slow_work(unsigned microseconds) { return usleep(microseconds) + 5; }

long without_size(long), without_type(long), forge_return(), constant();
}

// `forge_return` has `nap` return into the middle of `constant`'s first instruction, where there is a `ret` too.
asm(R"(
    .text
    .globl without_size, without_type, forge_return, constant
    .type without_size, @function
without_size:
    test %rdi, %rdi
    jz 1f
    lea 1(%rdi), %rax
    ret
1:  xor %eax, %eax
    ret
    .byte 0xc3, 0xc3, 0xff, 0xff
without_type:
    mov %rdi, %rax
    ret
forge_return:
    lea constant+1(%rip), %rax
    push %rax
    mov $20000, %edi
    mov nap@GOTPCREL(%rip), %rax
    jmp *%rax
constant:
    .cfi_startproc
    mov $0x109090c3, %eax
    ret
    .cfi_endproc
)");

namespace shop {
namespace {
PROBED void hidden() { sink = 3; }
}  // namespace

struct Cart {
    PROBED virtual ~Cart() { sink = 4; }
};

// With a virtual base, the variants of its destructor differ. GCC has them share a fourth, since they may not be cloned.
struct Part {
    virtual ~Part() {}
};
struct Wheel : virtual Part {
    PROBED ~Wheel() { sink = 5; }
};
}  // namespace shop

static void orders() {
    for (int id = 0; id < 30; id++) {
        if (shop_order__start_semaphore) DTRACE_PROBE1(shop, order__start, id);
        usleep(2000);
        if (shop_cache__miss_semaphore) DTRACE_PROBE2(shop, cache__miss, id % 3 ? "prices" : "stock", -5);
        if (shop_order__done_semaphore) DTRACE_PROBE2(shop, order__done, id, (short)(id < 10 ? -1 : 200));
    }
}

// Three jobs are queued, and another thread takes them in reverse order, 20 ms apart.
static void jobs() {
    for (long job = 1; job <= 3; job++) enqueue(job);
    std::thread([] {
        for (long job = 3; job >= 1; job--) usleep(20000), dequeue(0, job);
        dequeue(0, 99);
    }).join();
}

// Calls `dispatch` from code that is in no file: sub rsp, 8; call rdx; add rsp, 8; ret.
static void from_generated_code() {
    static const unsigned char code[] = {0x48, 0x83, 0xec, 8, 0xff, 0xd2, 0x48, 0x83, 0xc4, 8, 0xc3};
    void *page = mmap(nullptr, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof(code));
    for (int i = 0; i < 5; i++) ((int (*)(void *, unsigned, void *))page)((void *)slow_work, 20000, (void *)dispatch);
}

static void names() {
    for (int i = 0; i < 10; i++) {
        shop::hidden();
        step_one(), step_two(), step_two();
        sink = without_size(i % 2) + without_type(i);
        shop::Cart *volatile on_heap = new shop::Cart, on_stack;
        delete on_heap;
        shop::Part *volatile part = new shop::Wheel;
        shop::Wheel spare;
        delete part;
    }
}

int main(int, char **argv) {
    std::string action = argv[1];
    int (*volatile through_pointer)(int (*)(unsigned), unsigned) = dispatch;
    char line[16];

    if (action == "results") {
        for (int id = -2; id < 30; id++) sink = find_user(id, id < 15 ? "users" : "guests");
        for (long size = 1000; size >= -3; size--) sink = measure(size);
    } else if (action == "naps") {
        for (int i = 0; i < 10; i++) sink = nap(20000) + dispatch(slow_work, 20000);
    } else if (action == "pointers") {
        for (int i = 0; i < 100; i++) sink = through_pointer(slow_work, 20000);
    } else if (action == "generated") {
        for (int i = 0; i < 15; i++) sink = dispatch(slow_work, 20000);
        from_generated_code();
    } else if (action == "forged") {
        for (int i = 0; i < 25; i++)
            if (forge_return(), constant() != 0x109090c3) abort();
    } else if (action == "opens") {
        for (int i = 0; i < 20; i++) enqueue(i), close(open(i < 5 ? "/dev/null" : i < 8 ? "/dev/null/x" : "/nowhere", O_RDONLY));
    } else if (action == "wait") {
        while (puts("done"), fflush(stdout), fgets(line, sizeof(line), stdin)) orders();
    } else {
        action == "orders" ? orders() : action == "jobs" ? jobs() : names();
    }
}
