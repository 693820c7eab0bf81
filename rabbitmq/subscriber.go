package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/scheduler"
)

// SubscriberConfig sets up a [Subscriber].
type SubscriberConfig struct {
	// AMQP gives the queue, its bindings and the marshaler. In a pond, zero means the pond's own.
	AMQP amqp.Config
	// Concurrency is how many messages of one subscription are handled at once. Zero means 1.
	Concurrency int
	// Prefetch is how many messages a subscription fetches, running ones included. Zero means
	// AMQP's PrefetchCount at concurrency 1. Above that it means a window that follows the work:
	// Concurrency, and what the handlers will start within a tenth of a second, up to 64 MiB.
	Prefetch int
	// DrainTimeout is how long closing waits for running handlers before it cancels their
	// contexts. Keep it a few seconds below the router's CloseTimeout. Zero means 10s.
	DrainTimeout time.Duration
}

// Subscriber is a message.Subscriber that acks to the broker only once a message is handled
// or has a safe copy. A nacked message waits in a tier, so it never spins. The subscriber
// reconnects, and declares again what it finds missing. It has a connection only while it needs one.
type Subscriber struct {
	client     *Client
	amqp       amqp.Config
	settings   scheduler.Settings
	tiers      []time.Duration
	scheduler  *scheduler.Subscriber
	connection *consumeConnection
}

// NewSubscriber returns a subscriber on the client's broker, whatever config.AMQP.Connection
// says. Any tiers given are declared with each subscription, and the rest at its first delivery.
func (c *Client) NewSubscriber(config SubscriberConfig, tiers ...time.Duration) (*Subscriber, error) {
	settings, err := amqpconfig.Settings(config.AMQP, config.Concurrency, config.Prefetch, config.DrainTimeout)
	if err != nil {
		return nil, err
	}
	if c.group.Draining() {
		return nil, ErrClosed
	}
	s := &Subscriber{
		client: c, amqp: config.AMQP, settings: settings, tiers: tiers,
		scheduler: c.group.NewSubscriber(settings), connection: &consumeConnection{client: c},
	}
	// Watermill's requestreply makes a subscriber for each request, and never closes it.
	runtime.AddCleanup(s, func(connection *consumeConnection) { connection.keepForQueues(false) }, s.connection)
	return s, nil
}

// Subscribe declares the topic's queue and starts delivering from it. When ctx ends, the
// subscription drains as in [Subscriber.Close] and its channel closes.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	sub, err := s.newSubscription(topic)
	if err != nil {
		return nil, err
	}
	if err := s.client.checkCanCopy(s.client.openCtx); err != nil { // looking for a pause takes the same permission
		s.connection.release(sub.queue)
		return nil, fmt.Errorf("subscribe to queue %q: %w", sub.queue.name, err)
	}
	if s.amqp.Queue.Exclusive && !s.amqp.Queue.AutoDelete {
		s.connection.keepForQueues(true)
	}
	pause := s.client.pauses.watch(sub.queue, false)
	sub.shared.SetPaused(pause.current() != notPaused)
	messages, err := s.scheduler.Subscribe(ctx, sub.shared, sub.open, func() {
		pause.stop()
		s.connection.release(sub.queue)
	})
	if errors.Is(err, scheduler.ErrClosed) {
		return nil, ErrClosed
	} else if err != nil {
		return nil, fmt.Errorf("subscribe to queue %q: %w", sub.queue.name, err)
	}
	pause.steer(sub.shared.SetPaused)
	return messages, nil
}

// SubscribeInitialize declares the topic's queue and its bindings, and consumes nothing.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	sub, err := s.newSubscription(topic)
	if err != nil {
		return err
	}
	defer s.connection.release(sub.queue)
	if s.amqp.Queue.Exclusive {
		s.connection.keepForQueues(true)
	}
	ctx, cancel := context.WithTimeout(s.client.openCtx, scheduler.SubscribeTimeout)
	defer cancel()
	_, err = sub.buildTopology(ctx)
	return err
}

// newSubscription takes a share of the connection, which the caller must release.
func (s *Subscriber) newSubscription(topic string) (*subscription, error) {
	if s.scheduler.Closed() {
		return nil, ErrClosed
	}
	params, err := amqpconfig.Source(s.amqp, topic)
	if err != nil {
		return nil, err
	}
	queue := s.client.newWorkQueue(params, s.amqp)
	queue.expect(s.tiers)
	return &subscription{Subscriber: s, link: s.connection.acquire(), queue: queue, params: params, shared: queue.newSubscription()}, nil
}

// IsConnected reports that the subscriber is open, and that neither its client nor any of its
// subscriptions is reconnecting.
func (s *Subscriber) IsConnected() bool {
	reconnecting := func(sub health.Subscription) bool { return sub.State == health.Reconnecting }
	return !s.scheduler.Closed() && s.client.control.Connected() && !slices.ContainsFunc(s.scheduler.Health(), reconnecting)
}

// Close stops fetching and waits for running handlers, for up to DrainTimeout and a moment
// more. Unstarted deliveries return to the front of their queue, as do any that fail meanwhile,
// with no retry spent. It may be called more than once.
func (s *Subscriber) Close() error {
	s.scheduler.Close()
	s.connection.close()
	return nil
}
