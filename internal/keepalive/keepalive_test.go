package keepalive_test

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/keepalive"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

// renewWith returns a function that renews a queue on the broker at brokerURL, reached as config says.
func renewWith(t *testing.T, brokerURL string, config link.Config) func(queue string) error {
	direct, err := link.Open(link.Config{URLs: []string{brokerURL}, Logger: slog.Default()}, "test")
	require.NoError(t, err)
	defer direct.Close()
	major, _ := direct.Version()
	renewer := keepalive.New(config)
	t.Cleanup(renewer.Close)
	return func(queue string) error { return renewer.Renew(t.Context(), major, queue) }
}

func declare(t *testing.T, ch *amqp091.Channel, queue topology.Queue, bodies ...string) {
	_, err := ch.QueueDeclare(queue.Name, true, false, false, false, queue.Arguments)
	require.NoError(t, err)
	for _, body := range bodies {
		require.NoError(t, ch.Publish("", queue.Name, false, false, amqp091.Publishing{Body: []byte(body)}))
	}
}

func TestRenewingKeepsQueuesAndTouchesNoMessage(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	var scheme topology.Scheme
	full := []topology.Queue{scheme.DLQ("a/b +%2F é?"), scheme.Suspects("q"), scheme.Tier("q", time.Hour, 0), layout.Of(scheme).Siblings(time.Hour, 0)[0]}
	empty, witness := scheme.DLQ("empty"), scheme.DLQ("witness")
	ch := testenv.Channel(t, url)
	for _, queue := range full {
		declare(t, ch, queue, "first", "second")
	}
	declare(t, ch, empty)
	declare(t, ch, witness)
	renew := renewWith(t, url, link.Config{URLs: []string{url}})

	const expires = 5 * time.Second
	testenv.SetPolicy(t, url, "tidy", ".", 0, testenv.Policy{"expires": expires.Milliseconds(), "delivery-limit": 1})
	// The broker looks at each queue every 5s, so the others have all had their turn soon after the witness.
	for began := time.Now(); testenv.Depth(t, url, witness.Name) >= 0 || time.Since(began) < 2*expires+time.Second; time.Sleep(expires / 20) {
		require.Less(t, time.Since(began), time.Minute, "the policy has not struck")
		for _, queue := range append(full, empty) {
			require.NoError(t, renew(queue.Name), queue.Name)
		}
	}

	assert.ErrorIs(t, renew(witness.Name), keepalive.ErrMissing)
	assert.NoError(t, renew(empty.Name))
	for _, queue := range full {
		for _, want := range []string{"first", "second"} {
			d, _, err := ch.Get(queue.Name, true)
			require.NoError(t, err)
			assert.Equal(t, want, string(d.Body), queue.Name)
			assert.False(t, d.Redelivered, queue.Name)
		}
		assert.Zero(t, testenv.Depth(t, url, queue.Name))
	}
}

func TestRenewingConnectsAsTheServiceDoes(t *testing.T) {
	t.Parallel()
	direct := testenv.AMQPURL(t)
	declare(t, testenv.Channel(t, direct), topology.Scheme{}.DLQ("q"))
	as := func(user, password string) string {
		u, err := url.Parse(direct)
		require.NoError(t, err)
		u.User = url.UserPassword(user, password)
		return u.String()
	}
	user := testenv.Name(t)
	testenv.Management(t, http.MethodPut, "users/"+user, map[string]string{"password": "s3cret", "tags": ""}, nil)
	t.Cleanup(func() { testenv.Management(t, http.MethodDelete, "users/"+user, nil, nil) })
	testenv.Management(t, http.MethodPut, "permissions/"+testenv.VHost(direct)+"/"+user, map[string]string{"configure": "", "write": "", "read": "^q"}, nil)
	declare(t, testenv.Channel(t, direct), topology.Scheme{}.DLQ("private"))
	down := testenv.NewProxy(t, direct)
	down.Refuse()

	for name, config := range map[string]link.Config{
		"failover":    {URLs: []string{down.URL(), direct}},
		"amqps files": {URLs: []string{behindTLS(t, direct)}},
		"AMQPLAIN":    {URLs: []string{direct + "?auth_mechanism=external&auth_mechanism=amqplain"}},
		"config": {URLs: []string{as("nobody", "")}, AMQP: amqp091.Config{
			SASL: []amqp091.Authentication{&amqp091.PlainAuth{Username: user, Password: "s3cret"}}, Dial: amqp091.DefaultDial(time.Minute),
		}},
	} {
		assert.NoError(t, renewWith(t, direct, config)("q.dlq"), name)
	}

	renew := renewWith(t, direct, link.Config{URLs: []string{as(user, "s3cret")}})
	assert.ErrorIs(t, renew("private.dlq"), keepalive.ErrForbidden)
	assert.NoError(t, renew("q.dlq"))

	proxy := testenv.NewProxy(t, direct)
	renew = renewWith(t, direct, link.Config{URLs: []string{proxy.URL()}})
	require.NoError(t, renew("q.dlq"))
	proxy.Cut()
	assert.Eventually(t, func() bool { return renew("q.dlq") == nil }, 30*time.Second, 10*time.Millisecond)
}

func TestRenewingGivesUpOnAServerThatIsNotAMQP10(t *testing.T) {
	t.Parallel()
	for want, answer := range map[string]string{
		"does not speak":       "AMQP\x00\x00\x09\x01",
		"a frame of 429496729": "AMQP\x03\x01\x00\x00\xff\xff\xff\xff\x02\x01\x00\x00",
		"deadline exceeded":    "",
	} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		serve(t, listener, func(client net.Conn) {
			_, _ = client.Write([]byte(answer))
			_, _ = io.Copy(io.Discard, client)
		})
		timeout := time.Minute
		if answer == "" {
			timeout = 2 * time.Second
		}
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		err = keepalive.New(link.Config{URLs: []string{"amqp://" + listener.Addr().String()}}).Renew(ctx, 4, "q")
		cancel()
		assert.ErrorIs(t, err, keepalive.ErrNoConnection)
		assert.ErrorContains(t, err, want)
	}
}

// behindTLS returns an amqps URL for the same broker. It borrows httptest's certificate for 127.0.0.1.
func behindTLS(t *testing.T, direct string) string {
	server := httptest.NewTLSServer(nil)
	server.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	listener, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: server.TLS.Certificates})
	require.NoError(t, err)
	u, err := url.Parse(direct)
	require.NoError(t, err)
	address := u.Host
	serve(t, listener, func(client net.Conn) {
		if broker, err := net.Dial("tcp", address); err == nil {
			defer broker.Close()
			go func() { _, _ = io.Copy(client, broker) }()
			_, _ = io.Copy(broker, client)
		}
	})
	u.Scheme, u.Host, u.RawQuery = "amqps", listener.Addr().String(), url.Values{"cacertfile": {ca}}.Encode()
	return u.String()
}

// serve handles one connection.
func serve(t *testing.T, listener net.Listener, handle func(net.Conn)) {
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		if client, err := listener.Accept(); err == nil {
			defer client.Close()
			handle(client)
		}
	}()
}
