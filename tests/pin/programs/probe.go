// Uses the clock and randomness through Go's runtime, which has no libc beneath it.
package main

import (
	secure "crypto/rand"
	"fmt"
	"os"
	"time"
)

func main() {
	if os.Args[1] == "map" {
		order := map[int]bool{}
		for i := 0; i < 30; i++ {
			order[i] = true
		}
		for i := range order {
			fmt.Print(i, " ")
		}
		return
	}
	bytes := make([]byte, 8)
	secure.Read(bytes)
	time.Sleep(5 * time.Millisecond)
	fmt.Printf("%d %d %x\n", time.Now().Year(), time.Now().UnixNano(), bytes)
}
