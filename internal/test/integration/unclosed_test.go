package integration

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

// Watermill's requestreply makes one for each request. The test counts goroutines, so it runs alone.
func TestSubscribersThatAreNeverClosedLeakNothing(t *testing.T) {
	config, proxy := viaProxy(t, amqp.NewDurableQueueConfig(testenv.AMQPURL(t)))
	r := testpond.New(t, millpond.Config{AMQP: config})
	declare(t, r, r.Queue, nil)
	r.Send(r.Queue, "opens the connection for publishing")
	// A stock subscriber that dials for itself keeps its connection until it is closed, so these share one.
	shared, err := amqp.NewConnection(config.Connection, watermill.NopLogger{})
	require.NoError(t, err)
	defer shared.Close()
	connections, goroutines := proxy.Open(), goleak.IgnoreCurrent()

	awaitReply := func(subscriber message.Subscriber, queue string) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		replies, err := subscriber.Subscribe(ctx, queue)
		require.NoError(t, err)
		r.Send(queue, "reply")
		select {
		case reply := <-replies:
			reply.Ack()
		case <-time.After(testpond.Patience):
			t.Fatalf("no reply in %s", queue)
		}
	}
	for _, n := range numbered(10) {
		config.Queue.Durable, config.Queue.Exclusive, config.Queue.AutoDelete = false, true, true
		awaitReply(r.Subscriber(millpond.SubscriberConfig{AMQP: config}), "auto-delete."+n)

		adapted, err := r.Adapt(config)
		require.NoError(t, err)
		stock, err := amqp.NewSubscriberWithConnection(adapted, watermill.NopLogger{}, shared)
		require.NoError(t, err)
		defer stock.Close() // after the checks; without it, watermill-amqp races with itself as the connection closes
		awaitReply(stock, "stock."+n)

		config.Queue.AutoDelete = false
		awaitReply(r.Subscriber(millpond.SubscriberConfig{AMQP: config}), "exclusive."+n)
	}

	require.EventuallyWithT(t, func(c *assert.CollectT) {
		runtime.GC() // an exclusive queue is kept for as long as its subscriber could be used again
		assert.Equal(c, connections, proxy.Open())
	}, testpond.Patience, 10*testpond.Tick)
	for deadline := time.Now().Add(testpond.Patience); goleak.Find(goroutines) != nil && time.Now().Before(deadline); {
		time.Sleep(testpond.Tick)
	}
	goleak.VerifyNone(t, goroutines)
	assert.Empty(t, r.Health().Subscriptions)
	// The stock subscriber declares its queue again as it ends, so that one stays with the connection.
	for _, queue := range []string{"auto-delete.", "exclusive."} {
		r.AwaitDepth(queue+numbered(1)[0], -1)
	}
}
