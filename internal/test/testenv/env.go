package testenv

import (
	"crypto/rand"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	amqpVar       = "AMQP_URL"
	managementVar = "RABBITMQ_MANAGEMENT_URL"
	redisVar      = "REDIS_URL"
	postgresVar   = "POSTGRES_URL"

	waitTimeout  = 30 * time.Second
	pollInterval = 10 * time.Millisecond
)

// Name returns a short unique name that is safe for a queue, a Redis key or an unquoted SQL identifier.
func Name(testing.TB) string {
	return "t" + strings.ToLower(rand.Text()[:11])
}

// RedisURL returns the URL of the shared Redis. Tests keep their keys apart with [Name].
func RedisURL(t testing.TB) string {
	t.Helper()
	return sharedURL(t, redisVar)
}

func serversRequired() bool {
	return os.Getenv("MILLPOND_REQUIRE_SERVERS") == "1"
}

func sharedURL(t testing.TB, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		if serversRequired() {
			t.Fatalf("%s is not set, and MILLPOND_REQUIRE_SERVERS=1 forbids skipping", variable)
		}
		t.Skipf("%s is not set: `make test` starts the servers that this test needs", variable)
	}
	return value
}

func parseURL(t testing.TB, raw string) *url.URL {
	t.Helper()
	u, err := url.Parse(raw)
	require.NoError(t, err)
	return u
}
