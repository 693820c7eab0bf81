package testenv

import (
	"errors"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/quorum"
)

// AMQPURL returns a URL on the shared broker. Each call makes a fresh vhost,
// unless RABBITMQ_MANAGEMENT_URL is unset: then it returns AMQP_URL as it is.
func AMQPURL(t testing.TB) string {
	t.Helper()
	shared := sharedURL(t, amqpVar)
	if os.Getenv(managementVar) == "" {
		return shared
	}
	login, err := amqp091.ParseURI(shared)
	require.NoError(t, err)

	vhost := Name(t)
	Management(t, http.MethodPut, "/api/vhosts/"+vhost, nil, nil)
	t.Cleanup(func() { Management(t, http.MethodDelete, "/api/vhosts/"+vhost, nil, nil) })
	everything := map[string]string{"configure": ".*", "write": ".*", "read": ".*"}
	Management(t, http.MethodPut, "/api/permissions/"+vhost+"/"+login.Username, everything, nil)

	u := parseURL(t, shared)
	u.Path = "/" + vhost
	return u.String()
}

// Channel opens a channel on a connection of its own.
func Channel(t testing.TB, url string) *amqp091.Channel {
	t.Helper()
	conn := dial(t, url)
	t.Cleanup(func() { hangUp(conn) })
	return openChannel(t, conn)
}

// Depth returns the number of ready messages in a queue, or -1 if the queue is missing.
// It keeps no connection open, so it does not disturb a check for leaks.
func Depth(t testing.TB, url, queue string) int {
	t.Helper()
	conn := dial(t, url)
	defer hangUp(conn)
	q, err := quorum.Count(openChannel(t, conn), queue, waitTimeout)
	if isNotFound(err) {
		return -1
	}
	require.NoError(t, err)
	return q.Messages
}

// Take waits up to 30s for the queue to exist and hold a message, and returns that message, acked.
func Take(t testing.TB, url, queue string) amqp091.Delivery {
	t.Helper()
	conn := dial(t, url)
	defer func() { hangUp(conn) }()
	ch := openChannel(t, conn)
	// A consumer would be sent the next message too, and mark it redelivered.
	for deadline := time.Now().Add(waitTimeout); time.Now().Before(deadline); time.Sleep(pollInterval) {
		delivery, ok, err := ch.Get(queue, true)
		if isStarting(err) {
			hangUp(conn)
			conn = dial(t, url)
		}
		if isStarting(err) || isNotFound(err) {
			ch = openChannel(t, conn)
			continue
		}
		require.NoError(t, err)
		if ok {
			return delivery
		}
	}
	t.Fatalf("no message in queue %q after %s (depth %d)", queue, waitTimeout, Depth(t, url, queue))
	return amqp091.Delivery{}
}

func dial(t testing.TB, url string) *amqp091.Connection {
	t.Helper()
	conn, err := amqp091.Dial(url)
	require.NoError(t, err)
	return conn
}

func openChannel(t testing.TB, conn *amqp091.Connection) *amqp091.Channel {
	t.Helper()
	ch, err := conn.Channel()
	require.NoError(t, err)
	return ch
}

// hangUp has a deadline and ignores failure, since the test may have stalled or killed the broker.
func hangUp(conn *amqp091.Connection) {
	_ = conn.CloseDeadline(time.Now().Add(5 * time.Second))
}

func isNotFound(err error) bool {
	amqpErr, ok := errors.AsType[*amqp091.Error](err)
	return ok && amqpErr.Code == amqp091.NotFound
}

// isStarting tells a quorum queue that is still being declared. The broker drops the connection for it.
func isStarting(err error) bool {
	amqpErr, ok := errors.AsType[*amqp091.Error](err)
	return ok && amqpErr.Code == amqp091.InternalError
}
