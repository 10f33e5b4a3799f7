// Allocates on several goroutines, under a known call chain: chain_go MILLISECONDS.
// build chain_go: CGO_ENABLED=0 go build -ldflags='-s -w' -o $OUT $SRC
// build chain_go_lld: CGO_ENABLED=1 go build -buildmode=pie -ldflags='-s -linkmode=external -extldflags=-fuse-ld=lld' -o $OUT $SRC
// build chain_go_pie: CGO_ENABLED=1 go build -buildmode=pie -ldflags='-s -w -linkmode=external' -o $OUT $SRC
package main

import (
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"
)

func used() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

//go:noinline
func inner() int {
	seen := map[string]time.Time{}
	for i := 0; i < 5000; i++ {
		seen[strconv.Itoa(i)] = time.Now()
	}
	return len(seen)
}

//go:noinline
func outer(limit time.Duration, group *sync.WaitGroup) {
	for used() < limit {
		inner()
	}
	group.Done()
}

func main() {
	ms, _ := strconv.Atoi(os.Args[1])
	var group sync.WaitGroup
	for i := 0; i < 3; i++ {
		group.Add(1)
		go outer(time.Duration(ms)*time.Millisecond, &group)
	}
	group.Wait()
}
