package link_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

// openProxied returns a link and its first connection. It logs in with SASL, whose password the library blanks.
func openProxied(t *testing.T) (*link.Link, *amqp091.Connection, *testenv.Proxy) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.AMQPURL(t))
	uri, err := link.ParseURL(proxy.URL())
	require.NoError(t, err)
	l, err := link.Open(link.Config{
		URLs: []string{proxy.URL()}, Logger: slog.New(slog.DiscardHandler),
		AMQP: amqp091.Config{SASL: []amqp091.Authentication{uri.PlainAuth()}},
	}, "test")
	require.NoError(t, err)
	t.Cleanup(l.Close)
	conn, err := l.Conn(t.Context())
	require.NoError(t, err)
	return l, conn, proxy
}

func TestCallersShareOneNewConnectionAfterAnOutage(t *testing.T) {
	l, lost, proxy := openProxied(t)
	closed := lost.NotifyClose(make(chan *amqp091.Error, 1))
	proxy.Refuse()
	proxy.Cut()
	require.NotNil(t, <-closed)
	assert.False(t, l.Connected())

	ctx, cancel := context.WithTimeout(t.Context(), 45*time.Second)
	defer cancel()
	conns := make([]*amqp091.Connection, 10)
	var callers errgroup.Group
	for i := range conns {
		callers.Go(func() (err error) {
			conns[i], err = l.Conn(ctx)
			return err
		})
	}
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		ended, cancel := context.WithCancel(ctx)
		cancel()
		_, err := l.Conn(ended)
		assert.ErrorContains(t, err, "connect to RabbitMQ at")
	}, 45*time.Second, 10*time.Millisecond, "a caller that gives up hears why")
	proxy.Restore()

	require.NoError(t, callers.Wait())
	for _, conn := range conns {
		assert.Same(t, conns[0], conn)
	}
	assert.True(t, l.Connected())
}

func TestCloseEndsACallThatWaitsOnASilentBroker(t *testing.T) {
	l, conn, proxy := openProxied(t)
	proxy.Stall()
	call := make(chan error, 1)
	go func() { call <- link.OnChannel(conn, func(*amqp091.Channel) error { return nil }) }()
	l.Close()

	assert.Error(t, <-call)
	_, err := l.Conn(t.Context())
	assert.ErrorIs(t, err, link.ErrClosed)
}

func TestARefusalIsToldFromAnUnreachableBroker(t *testing.T) {
	l, conn, proxy := openProxied(t)
	err := l.OnChannel(t.Context(), func(ch *amqp091.Channel) error {
		_, err := ch.QueueDeclarePassive(testenv.Name(t), false, false, false, false, nil)
		return err
	})
	assert.True(t, link.HasCode(err, amqp091.NotFound), err)
	assert.False(t, conn.IsClosed())

	config := link.Config{URLs: []string{proxy.URL()}, AMQP: amqp091.Config{Vhost: testenv.Name(t)}}
	_, err = link.Open(config, "test")
	require.Error(t, err)
	assert.False(t, link.IsUnreachable(err), err)
	proxy.Refuse()
	_, err = link.Open(config, "test")
	assert.True(t, link.IsUnreachable(err), err)
}
