// Divides 42 by 6 five times, and -12 by -4 twice.
// build shop_go: CGO_ENABLED=0 go build -ldflags=-s -o $OUT $SRC
package main

//go:noinline
func divide(dividend, divisor int) int {
	return dividend / divisor
}

func main() {
	for i := 0; i < 5; i++ {
		divide(42, 6)
	}
	divide(-12, -4)
	divide(-12, -4)
}
