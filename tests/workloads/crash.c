// Waits for a line of input, and then dies as its argument says: `segv`, `abort`, or `handled`, which survives.
// build crash: gcc -O2 -fno-optimize-sibling-calls -Wall -Werror -o $OUT $SRC
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

__attribute__((noipa)) static void write_to(int *place) {
    *place = 1;
}

__attribute__((noipa)) static void give_up(void) {
    abort();
}

static void ignore(int number) {
    (void)number;
}

int main(int argc, char **argv) {
    char line[16];
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    puts("ready");
    fflush(stdout);
    if (argc != 2 || !fgets(line, sizeof(line), stdin)) return 2;
    if (!strcmp(argv[1], "segv")) write_to(NULL);
    if (!strcmp(argv[1], "abort")) give_up();
    signal(SIGSEGV, ignore);
    return raise(SIGSEGV);
}
