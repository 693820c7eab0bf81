package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/link"
)

const (
	defaultDrainTimeout = 10 * time.Second
	subscribeTimeout    = 30 * time.Second
	maxConcurrency      = 10_000
	// Enough to keep every handler busy while acks and copies are on their way.
	prefetchPerHandler = 4
	// A quorum queue's own cap, which also bounds our memory when the config sets none.
	unlimitedPrefetch = 2000
)

// SubscriberConfig sets up a [Subscriber].
type SubscriberConfig struct {
	// AMQP gives the queue, its bindings and the marshaler. In a pond, zero means the pond's own.
	AMQP amqp.Config
	// Concurrency is how many messages of one subscription are handled at once. Zero means 1.
	// Above 1, the prefetch is raised to at least four times it.
	Concurrency int
	// DrainTimeout is how long closing waits for running handlers before it cancels their
	// contexts. Keep it a few seconds below the router's CloseTimeout. Zero means 10s.
	DrainTimeout time.Duration
}

// Subscriber is a message.Subscriber that acks to the broker only once a message is handled
// or has a safe copy. A nacked message waits in a tier, so it never spins. The subscriber
// reconnects, and declares again what it finds missing.
type Subscriber struct {
	client   *Client
	config   SubscriberConfig
	tiers    []time.Duration
	prefetch int
	link     *link.Link
	closing  context.Context
	close    context.CancelFunc

	mu        sync.Mutex // orders Subscribe against Close
	running   sync.WaitGroup
	ephemeral []*workQueue
	closed    sync.Once
}

// NewSubscriber returns a subscriber on the client's broker, whatever config.AMQP.Connection
// says. Any tiers given are declared with each subscription, and the rest at its first delivery.
func (c *Client) NewSubscriber(config SubscriberConfig, tiers ...time.Duration) (*Subscriber, error) {
	if err := checkSubscribing(config.AMQP); err != nil {
		return nil, err
	}
	prefetch := config.AMQP.Consume.Qos.PrefetchCount
	switch {
	case config.Concurrency < 0 || config.Concurrency > maxConcurrency:
		return nil, fmt.Errorf("field Concurrency is %d; use 1 to %d", config.Concurrency, maxConcurrency)
	case config.DrainTimeout < 0:
		return nil, fmt.Errorf("field DrainTimeout is %s; use a positive duration", config.DrainTimeout)
	case prefetch < 0 || prefetch > math.MaxUint16:
		return nil, fmt.Errorf("AMQP.Consume.Qos.PrefetchCount is %d; use 0 to %d", prefetch, math.MaxUint16)
	}
	config.Concurrency = max(config.Concurrency, 1)
	config.DrainTimeout = cmp.Or(config.DrainTimeout, defaultDrainTimeout)
	if prefetch = cmp.Or(prefetch, unlimitedPrefetch); config.Concurrency > 1 {
		prefetch = max(prefetch, prefetchPerHandler*config.Concurrency)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.subscribers == nil {
		return nil, ErrClosed
	}
	s := &Subscriber{client: c, config: config, tiers: tiers, prefetch: prefetch, link: link.New(c.dial, "consume")}
	s.closing, s.close = context.WithCancel(context.Background())
	c.subscribers[s] = struct{}{}
	return s, nil
}

func checkSubscribing(config amqp.Config) error {
	return errors.Join(
		required(config.Queue.GenerateName != nil, "Queue.GenerateName"),
		required(config.Exchange.GenerateName != nil, "Exchange.GenerateName"),
		required(config.QueueBind.GenerateRoutingKey != nil, "QueueBind.GenerateRoutingKey"),
	)
}

// Subscribe declares the topic's queue and starts delivering from it. When ctx ends, the
// subscription drains as in [Subscriber.Close] and its channel closes.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	sub, err := s.newSubscription(ctx, topic)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	if err = s.closing.Err(); err == nil {
		s.running.Add(1)
		if sub.queue.ephemeral() {
			s.ephemeral = append(s.ephemeral, sub.queue)
		}
	}
	s.mu.Unlock()
	if err != nil {
		sub.release()
		return nil, ErrClosed
	}

	// Not cut short by ctx: a router that is stopped while it starts should end without an error.
	startup, cancel := context.WithTimeout(s.closing, subscribeTimeout)
	defer cancel()
	session, err := sub.open(startup, time.Now())
	if err != nil {
		sub.release()
		s.running.Done()
		return nil, fmt.Errorf("subscribe to queue %q: %w", sub.queue.name, err)
	}
	go func() {
		defer s.running.Done()
		sub.run(session)
	}()
	return sub.out, nil
}

// SubscribeInitialize declares the topic's queue and its bindings, and consumes nothing.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	ctx, cancel := context.WithTimeout(s.closing, subscribeTimeout)
	defer cancel()
	sub, err := s.newSubscription(ctx, topic)
	if err != nil {
		return err
	}
	defer sub.release()
	conn, err := s.link.Conn(ctx)
	if err != nil {
		return err
	}
	return link.Do(ctx, func() error { return sub.buildTopology(conn) })
}

// Close stops fetching and waits for running handlers, for up to DrainTimeout and a moment
// more. Unstarted deliveries return to their queue, as do any that fail meanwhile, with no
// retry spent. It may be called more than once.
func (s *Subscriber) Close() error {
	s.closed.Do(func() {
		s.mu.Lock()
		s.close()
		s.mu.Unlock()
		s.running.Wait()
		s.link.Close() // an exclusive queue goes only now

		ctx, cancel := context.WithTimeout(s.client.life, farewell)
		defer cancel()
		for _, queue := range s.ephemeral {
			queue.removeExpiringTiers(ctx)
		}
		s.client.mu.Lock()
		defer s.client.mu.Unlock()
		delete(s.client.subscribers, s)
	})
	return nil
}
