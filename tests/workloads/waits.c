// Threads that wait in known ways, and time that themselves.
// build waits: gcc -O2 -fno-optimize-sibling-calls -Wall -Werror -pthread -o $OUT $SRC
//
// Usage: waits SECONDS JOB...
// It prints "ready", starts a thread for each job at the first line of input, and when they have ended prints for
// each the line `JOB calls asleep_ns runqueue_ns`, then "done". It ends with its input. The files are made in $WAITS_DIR.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define JOB __attribute__((noipa)) static void
#define MILLISECOND 1000

static long long deadline;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, never = PTHREAD_MUTEX_INITIALIZER;
static int there[2], back[2], file;
static char block[1 << 16] __attribute__((aligned(4096)));

static long long now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static long long run_delay(void) {
    long long ran, waited = 0;
    FILE *statistics = fopen("/proc/thread-self/schedstat", "r");
    if (!statistics || fscanf(statistics, "%lld %lld", &ran, &waited) != 2) abort();
    fclose(statistics);
    return waited;
}

static void check(int is_ok) {
    if (!is_ok) abort();
}

JOB hold_lock(void) {
    pthread_mutex_lock(&lock);
    usleep(30 * MILLISECOND);
    pthread_mutex_unlock(&lock);
    usleep(10 * MILLISECOND);
}

JOB wait_for_lock(void) {
    pthread_mutex_lock(&lock);
    pthread_mutex_unlock(&lock);
    usleep(5 * MILLISECOND);
}

JOB sync_file(void) {
    check(pwrite(file, block, sizeof(block), 0) == sizeof(block) && !fsync(file));
}

JOB read_disk(void) {
    check(pread(file, block, sizeof(block), 0) >= 0);
}

JOB take_nap(void) {
    usleep(20 * MILLISECOND);
}

JOB take_long_nap(void) {
    usleep(200 * MILLISECOND);
}

JOB blink(void) {
    usleep(MILLISECOND);
}

JOB spin(void) {
    for (volatile int i = 0; i < 1000000; i++) {
    }
}

JOB compete(void) {
    cpu_set_t first = {};
    CPU_SET(0, &first);
    sched_setaffinity(0, sizeof(first), &first);
    spin();
}

JOB ping(void) {
    char byte = 0;
    check(write(there[1], &byte, 1) == 1 && read(back[0], &byte, 1) == 1);
}

JOB run_child(void) {
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_NAME, "waits-child");
        sync_file();
        _exit(0);
    }
    check(waitpid(child, NULL, 0) == child);
}

static void *answer_pings(void *unused) {
    char byte;
    while (read(there[0], &byte, 1) == 1) check(write(back[1], &byte, 1) == 1);
    return unused;
}

__attribute__((noipa)) static void *await_work(void *number) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t work = PTHREAD_COND_INITIALIZER;
    char name[16];
    snprintf(name, sizeof(name), "pool-%d", (short)(long)number);
    prctl(PR_SET_NAME, name);
    pthread_mutex_lock(&mutex);
    while (!pthread_cond_wait(&work, &mutex)) {
    }
    return NULL;
}

__attribute__((noipa)) static void *deadlock(void *unused) {
    pthread_mutex_lock(&never);
    return unused;
}

struct job {
    const char *name;
    void (*step)(void);
    pthread_t thread;
    long long calls, asleep, runqueue;
};

static void *work(void *argument) {
    struct job *job = argument;
    prctl(PR_SET_NAME, job->name);
    long long start = now(CLOCK_MONOTONIC), ran = now(CLOCK_THREAD_CPUTIME_ID), queued = run_delay();
    for (; now(CLOCK_MONOTONIC) < deadline; job->calls++) job->step();
    job->runqueue = run_delay() - queued;
    job->asleep = now(CLOCK_MONOTONIC) - start - (now(CLOCK_THREAD_CPUTIME_ID) - ran) - job->runqueue;
    return NULL;
}

static void start(void *(*function)(void *), long count) {
    pthread_t thread;
    for (long i = 0; i < count; i++) check(!pthread_create(&thread, NULL, function, (void *)i));
}

int main(int argc, char **argv) {
#define KNOWN(function) {#function, function}
    struct job known[] = {KNOWN(hold_lock), KNOWN(wait_for_lock), KNOWN(sync_file), KNOWN(read_disk),
                          KNOWN(take_nap),  KNOWN(take_long_nap), KNOWN(blink),     KNOWN(spin),
                          KNOWN(compete),   KNOWN(ping),          KNOWN(run_child)};
    struct job *jobs = calloc(argc, sizeof(*jobs));
    int count = 0;
    char line[16];

    check(!pipe(there) && !pipe(back) && !pthread_mutex_lock(&never));
    if (getenv("WAITS_DIR")) check((file = open(getenv("WAITS_DIR"), O_TMPFILE | O_RDWR | O_DIRECT, 0600)) > 0);
    for (int i = 2; i < argc; i++) {
        if (!strcmp(argv[i], "pool")) start(await_work, 300);
        if (!strcmp(argv[i], "deadlock")) start(deadlock, 3);
        if (!strcmp(argv[i], "ping")) start(answer_pings, 1);
        for (size_t k = 0; k < sizeof(known) / sizeof(*known); k++)
            if (!strcmp(argv[i], known[k].name)) jobs[count++] = known[k];
    }
    setlinebuf(stdout);
    puts("ready");
    if (!fgets(line, sizeof(line), stdin)) return 1;
    deadline = now(CLOCK_MONOTONIC) + atof(argv[1]) * 1e9;
    for (int i = 0; i < count; i++) check(!pthread_create(&jobs[i].thread, NULL, work, &jobs[i]));
    for (int i = 0; i < count; i++) {
        pthread_join(jobs[i].thread, NULL);
        printf("%s %lld %lld %lld\n", jobs[i].name, jobs[i].calls, jobs[i].asleep, jobs[i].runqueue);
    }
    puts("done");
    while (fgets(line, sizeof(line), stdin)) {
    }
    return 0;
}
