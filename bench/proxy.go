package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	proxyTargetVar = "MILLPOND_BENCH_PROXY_TO"
	proxyDelay     = time.Millisecond
)

// packet is bytes on their way to a server, or with none the end of their connection.
type packet struct {
	data []byte
	due  time.Time
	to   chan<- []byte
}

// serveProxy prints its loopback address, and delays what clients send to target until its input closes.
func serveProxy(target string) {
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1) // for deliverWhenDue, which sleeps in a system call
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr())
	inTransit := make(chan packet, 1<<16)
	go deliverWhenDue(inTransit)
	go func() {
		for {
			go relay(must(listener.Accept()), must(net.Dial("tcp", target)), inTransit)
		}
	}()
	must(io.Copy(io.Discard, os.Stdin))
}

// deliverWhenDue does not use time.Sleep, which in an idle process is up to a millisecond late.
func deliverWhenDue(inTransit <-chan packet) {
	for p := range inTransit {
		for wait := time.Until(p.due); wait > 0; wait = time.Until(p.due) {
			_, _ = unix.Select(0, nil, nil, nil, new(unix.NsecToTimeval(int64(wait)))) // a signal ends it early
		}
		p.to <- p.data
	}
}

func relay(client, server net.Conn, inTransit chan<- packet) {
	arrived := make(chan []byte, 1<<12)
	go func() {
		defer client.Close()
		_, _ = io.Copy(client, server) // either side may hang up
	}()
	go func() {
		defer server.Close()
		for data := <-arrived; data != nil; data = <-arrived {
			_, _ = server.Write(data) // the copy above notices a lost server
		}
	}()
	buffer := make([]byte, 64<<10)
	for n := 1; n > 0; {
		n, _ = client.Read(buffer) // no bytes means that the client has gone
		inTransit <- packet{append([]byte(nil), buffer[:n]...), time.Now().Add(proxyDelay), arrived}
	}
}
