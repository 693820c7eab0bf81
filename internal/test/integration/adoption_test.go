package integration

import (
	"context"
	"log/slog"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/rabbitmq"
)

// A release is one version of a service; it sets up a router and returns its subscriber.
type release func(t *testing.T, config amqp.Config, router *message.Router, poisonTopic string) message.Subscriber

func stockRelease(t *testing.T, config amqp.Config, router *message.Router, poisonTopic string) message.Subscriber {
	logger := watermill.NopLogger{}
	pub, err := amqp.NewPublisher(config, logger)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pub.Close()) })
	poisonQueue, err := middleware.PoisonQueue(pub, poisonTopic)
	require.NoError(t, err)
	retrier := middleware.Retry{MaxRetries: 2, InitialInterval: ms}

	sub, err := amqp.NewSubscriber(config, logger)
	require.NoError(t, err)
	router.AddMiddleware(poisonQueue, retrier.Middleware)
	return sub
}

// marshalerRelease is step 1 of docs/migrating.md.
func marshalerRelease(t *testing.T, config amqp.Config, router *message.Router, poisonTopic string) message.Subscriber {
	config.Marshaler = rabbitmq.Marshaler{Inner: config.Marshaler}
	return stockRelease(t, config, router, poisonTopic)
}

// pondRelease is step 2, with delays that a test can wait for.
func pondRelease(t *testing.T, config amqp.Config, router *message.Router, _ string) message.Subscriber {
	pond, err := millpond.New(millpond.Config{AMQP: config, Default: withSteps(200*ms, 3*time.Second), Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pond.Close()) })
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	require.NoError(t, err)
	router.AddMiddleware(pond.Middleware)
	return sub
}

// orderBook is a service's effects. Every fifth order fails once, and every fiftieth always.
type orderBook struct {
	calls   testpond.Calls
	handled sync.Map
}

func (b *orderBook) handle(msg *message.Message) error {
	n, _ := strconv.Atoi(string(msg.Payload))
	if call := b.calls.Add(msg); n%50 == 0 || n%5 == 0 && call == 1 {
		return errBoom
	}
	b.handled.Store(n, true)
	return nil
}

func TestARollingDeployAndItsRollbackLoseNothing(t *testing.T) {
	testpond.EachQueueType(t, testRollingDeploy)
}

func testRollingDeploy(t *testing.T, config amqp.Config) {
	config.Publish.ConfirmDelivery = true
	url, queue := config.Connection.AmqpURI, testenv.Name(t)
	for _, name := range []string{queue, queue + "-poison"} {
		_, err := testenv.Channel(t, url).QueueDeclare(name, true, false, false, false, config.Queue.Arguments)
		require.NoError(t, err)
	}
	producer, err := amqp.NewPublisher(config, watermill.NopLogger{})
	require.NoError(t, err)
	defer producer.Close()
	sent := 0
	produce := func() {
		for range 70 {
			sent++
			require.NoError(t, producer.Publish(queue, message.NewMessage(watermill.NewUUID(), []byte(strconv.Itoa(sent)))))
		}
	}
	var book orderBook
	start := func(version release) *message.Router {
		router := message.NewDefaultRouter(nil)
		router.AddConsumerHandler("billing", queue, version(t, config, router, queue+"-poison"), book.handle)
		go func() { assert.NoError(t, router.Run(context.Background())) }()
		<-router.Running()
		return router
	}

	produce() // messages are waiting before any instance runs
	running := start(stockRelease)
	// The stock marshaler cannot read a quorum queue's redelivery, so the first release stops while idle.
	require.Eventually(t, func() bool { _, ok := book.handled.Load(sent); return ok }, testpond.Patience, testpond.Tick)
	for _, next := range []release{marshalerRelease, pondRelease, pondRelease, marshalerRelease} {
		starting := start(next)
		if sent > 70 {
			produce() // old and new side by side
		}
		require.NoError(t, running.Close())
		running = starting
		produce()
	}
	defer running.Close()

	// What waited in a tier at the rollback returns to the old code, which handles or poisons it.
	poisoned := map[string]bool{}
	ch := testenv.Channel(t, url)
	for n, deadline := 1, time.Now().Add(testpond.Patience); n <= sent; {
		if _, handled := book.handled.Load(n); handled || n%50 == 0 && poisoned[strconv.Itoa(n)] {
			n++
			continue
		}
		require.True(t, time.Now().Before(deadline), "order %d is neither handled nor poisoned; %d suspects", n, testenv.Depth(t, url, queue+".suspects"))
		for _, kept := range []string{"-poison", ".dlq"} {
			if d, ok, _ := ch.Get(queue+kept, true); ok {
				poisoned[string(d.Body)] = true
			}
		}
		time.Sleep(testpond.Tick)
	}
}
