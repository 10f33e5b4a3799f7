// A UDP server on port 514 whose one reader computes for every packet, and moves from thread to thread.
// build collector_go: CGO_ENABLED=0 go build -o $OUT $SRC
package main

import (
	"fmt"
	"net"
	"syscall"
)

var sum int

//go:noinline
func parseRecord() {
	for i := 0; i < 10_000_000; i++ {
		sum += i ^ sum
	}
}

func main() {
	server, err := net.ListenPacket("udp4", ":514")
	if err != nil {
		panic(err)
	}
	fmt.Println("ready")
	packet, turn := make([]byte, 2048), make(chan bool)
	for {
		// The reader's thread is kept asleep for a while after each turn, so another must take the next.
		go func() {
			server.ReadFrom(packet)
			parseRecord()
			turn <- true
			syscall.Nanosleep(&syscall.Timespec{Nsec: 30_000_000}, nil)
		}()
		<-turn
	}
}
