package confirm

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

const patience = 45 * time.Second

// fixture is a sender whose connection can be broken, and a queue that it has sent one message to.
type fixture struct {
	*Sender
	url, queue string
	proxy      *testenv.Proxy
}

func newFixture(t *testing.T) fixture {
	t.Parallel()
	f := fixture{url: testenv.AMQPURL(t), queue: testenv.Name(t)}
	f.proxy = testenv.NewProxy(t, f.url)
	_, err := testenv.Channel(t, f.url).QueueDeclare(f.queue, true, false, false, false, nil)
	require.NoError(t, err)
	l, err := link.Open(link.Config{URLs: []string{f.proxy.URL()}, Logger: slog.New(slog.DiscardHandler)}, "test")
	require.NoError(t, err)
	t.Cleanup(l.Close)
	f.Sender = NewSender(l)
	require.NoError(t, f.Send(t.Context(), f.message("first"))[0])
	testenv.Take(t, f.url, f.queue)
	return f
}

func (f fixture) message(body string) Message {
	return Message{RoutingKey: f.queue, Body: []byte(body)}
}

func TestMoreThanAWindowArrivesInOrderWithAFateForEach(t *testing.T) {
	f := newFixture(t)
	var messages []Message
	var routed []string
	for i := range window + 10 {
		m := f.message(fmt.Sprint(i))
		if i%maxChunk == 0 {
			m.RoutingKey = "missing"
		} else {
			routed = append(routed, string(m.Body))
		}
		messages = append(messages, m)
	}
	for i, err := range f.Send(t.Context(), messages...) {
		if i%maxChunk == 0 {
			assert.ErrorIs(t, err, scheduler.ErrUnroutable)
		} else {
			require.NoError(t, err)
		}
	}
	require.Equal(t, len(routed), testenv.Depth(t, f.url, f.queue))
	deliveries, err := testenv.Channel(t, f.url).Consume(f.queue, "", true, false, false, false, nil)
	require.NoError(t, err)
	for _, body := range routed {
		require.Equal(t, body, string((<-deliveries).Body))
	}
}

func TestAMessageCutOffByALostConnectionIsSentAgain(t *testing.T) {
	f := newFixture(t)
	ch := f.shared
	f.proxy.Stall()
	result := make(chan error, 1)
	go func() { result <- f.Send(t.Context(), f.message("cut off"))[0] }()
	require.Eventually(t, func() bool { return len(f.unconfirmed(ch)) == 1 }, patience, time.Millisecond)
	f.proxy.Cut()
	f.proxy.Restore()

	require.NoError(t, <-result)
	assert.Equal(t, "cut off", string(testenv.Take(t, f.url, f.queue).Body))
}

// The client library marks a connection closed first, and then each of its channels.
func TestAMessageSentWhileItsConnectionClosesIsSentAgain(t *testing.T) {
	f := newFixture(t)
	for range 5 {
		conn := f.shared.conn
		for range 200 {
			_, err := conn.Channel()
			require.NoError(t, err)
		}
		f.proxy.Cut()
		for !conn.IsClosed() {
			runtime.Gosched()
		}
		require.NoError(t, f.Send(t.Context(), f.message("cut off"))[0])
	}
}

func TestAnUnconfirmedMessageKeepsItsShareOfTheWindowUntilItIsAnswered(t *testing.T) {
	f := newFixture(t)
	ch := f.shared
	f.proxy.Stall()
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() { result <- f.Send(ctx, f.message("late"))[0] }()
	require.Eventually(t, func() bool { return len(f.unconfirmed(ch)) == 1 }, patience, time.Millisecond)
	cancel()

	err := <-result
	assert.ErrorIs(t, err, ErrUnconfirmed)
	assert.ErrorIs(t, err, context.Canceled)
	require.False(t, ch.capacity.TryAcquire(window))
	f.proxy.Restore()
	require.Eventually(t, func() bool { return ch.capacity.TryAcquire(window) }, patience, time.Millisecond)
}

func TestAClosedLinkConfirmsNothing(t *testing.T) {
	f := newFixture(t)
	f.link.Close()
	err := f.Send(t.Context(), f.message("too late"))[0]
	assert.ErrorIs(t, err, ErrUnconfirmed)
	assert.ErrorIs(t, err, link.ErrClosed)
}
