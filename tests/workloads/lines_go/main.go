// Eight goroutines recurse until their stacks have moved, and sleep, so that they change threads.
//
// build lines_go: go build -o $OUT $SRC
package main

import (
	"sync"
	"time"
)

//go:noinline
func descend(depth int) int {
	var padding [64]int
	padding[depth%64] = depth
	if depth == 0 {
		time.Sleep(4 * time.Millisecond) // @bottom
		return 0
	}
	below := descend(depth - 1) // @recurse
	return below + padding[below%64]
}

func main() {
	var running sync.WaitGroup
	for i := 0; i < 8; i++ {
		running.Add(1)
		go func() {
			defer running.Done()
			descend(100)
		}()
	}
	running.Wait()
}
