// Stacks that cross Go's runtime: stacks_go grow|callback|inlined MILLISECONDS.
// build stacks_go: CGO_ENABLED=1 go build -ldflags='-s -w' -o $OUT $SRC
package main

/*
extern void calledBack(void);

static void callBack(void) {
	calledBack();
	__asm__ volatile("");
}
*/
import "C"

import (
	"os"
	"strconv"
	"syscall"
	"time"
)

var sink int

func used() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

//go:noinline
func descend(depth int) int {
	var padding [1000]byte
	padding[depth] = byte(depth)
	if depth == 0 {
		return 0
	}
	return descend(depth-1) + int(padding[7])
}

func grow() {
	done := make(chan int)
	go func() { done <- descend(60) }()
	<-done
}

func innermost() {
	for i := 0; i < 1000000; i++ {
		sink = sink*31 + i
	}
}

func between() { innermost() }

//go:noinline
func inlined() { between() }

//export calledBack
func calledBack() { inlined() }

//go:noinline
func callback() { C.callBack() }

func main() {
	scene := map[string]func(){"grow": grow, "callback": callback, "inlined": inlined}[os.Args[1]]
	milliseconds, _ := strconv.Atoi(os.Args[2])
	for used() < time.Duration(milliseconds)*time.Millisecond {
		scene()
	}
}
