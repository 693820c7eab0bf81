package testenv

import (
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"testing"
)

// These ports lie below the ephemeral range, so no client takes one while its server is down.
// They, and the Redis Cluster bus 10000 above them, stay clear of those that scripts/servers picks.
const firstPort, portCount = 11300, 4300

var promisedPorts sync.Map

func freePort(t testing.TB) string {
	t.Helper()
	for range portCount {
		port := strconv.Itoa(firstPort + rand.N(portCount))
		if _, promised := promisedPorts.LoadOrStore(port, true); promised {
			continue
		}
		if listener, err := net.Listen("tcp", "127.0.0.1:"+port); err == nil {
			_ = listener.Close()
			return port
		}
	}
	t.Fatal("no free port on loopback")
	return ""
}
