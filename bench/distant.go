package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
)

// distant reaches each server through a proxy that adds a millisecond to a round trip.
var distant = sync.OnceValue(func() servers {
	return servers{startProxy(direct.amqp, "5672"), startProxy(direct.redis, "6379"), startProxy(direct.postgres, "5432")}
})

// proxyInputs are kept from the garbage collector, as a proxy ends when its input closes.
var proxyInputs []io.Closer

// startProxy returns serverURL with the address of a new proxy. The proxy is a child
// process, so its CPU counts as the servers' and not as the client's.
func startProxy(serverURL, defaultPort string) string {
	u := must(url.Parse(serverURL))
	proxy := exec.Command(must(os.Executable()))
	proxy.Env = append(os.Environ(), proxyTargetVar+"="+net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPort)))
	proxy.Stderr = os.Stderr
	proxyInputs = append(proxyInputs, must(proxy.StdinPipe()))
	output := bufio.NewReader(must(proxy.StdoutPipe()))
	check(proxy.Start())
	u.Host = strings.TrimSpace(must(output.ReadString('\n')))
	return u.String()
}

// proxyRoundTrip shows how far away a distant server really is.
func proxyRoundTrip() {
	median := func(at servers) time.Duration {
		rdb := at.newRedis(1)
		defer rdb.Close()
		times := make([]time.Duration, 200)
		for i := range times {
			began := time.Now()
			check(rdb.Ping(background).Err())
			times[i] = time.Since(began)
		}
		return percentile(times, 50).Round(time.Microsecond)
	}
	fmt.Printf("  a Redis PING takes %v directly, and %v through the proxy\n", median(direct), median(distant()))
}
