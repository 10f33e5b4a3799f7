// Calls main.(*Tree).Descend 50 deep in each of 20 goroutines, whose stacks grow and move on the
// way, and main.total 100 times, half of which panic.
//
// build calls_go_lld: CGO_ENABLED=1 go build -buildmode=pie -ldflags='-s -linkmode=external -extldflags=-fuse-ld=lld' -o $OUT $SRC
// build calls_go: CGO_ENABLED=0 go build -ldflags=-s -o $OUT $SRC
package main

import (
	"fmt"
	"runtime"
	"sync"
	"time"
)

// Tree gives a method a receiver.
type Tree struct{}

// Descend takes a KiB of stack at each level, and sleeps at the last.
//
//go:noinline
func (tree *Tree) Descend(depth int) byte {
	var frame [1024]byte
	frame[depth] = 1
	if depth == 1 {
		runtime.GC()
		time.Sleep(20 * time.Millisecond)
		return 1
	}
	return tree.Descend(depth-1) + frame[depth%512]
}

//go:noinline
func total(items int) int {
	if items%2 == 1 {
		panic("odd")
	}
	return items
}

func panics(items int) (caught bool) {
	defer func() { caught = recover() != nil }()
	total(items)
	return false
}

func main() {
	var group sync.WaitGroup
	for i := 0; i < 20; i++ {
		group.Add(1)
		go func() {
			defer group.Done()
			if new(Tree).Descend(50) != 50 {
				panic("a frame was corrupted")
			}
		}()
	}
	group.Wait()
	caught := 0
	for i := 0; i < 100; i++ {
		if panics(i) {
			caught++
		}
	}
	fmt.Println("caught", caught)
}
