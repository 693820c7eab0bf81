package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

const (
	minReopenPause = 100 * time.Millisecond
	maxReopenPause = 5 * time.Second
	prepareWait    = 5 * time.Second
	// How long a cancelled handler has to return, and a channel to close.
	farewell = 2 * time.Second
)

// subscription is one topic's consumer, across any number of reconnects.
type subscription struct {
	*Subscriber
	queue  *workQueue
	params amqp.BuildTopologyParams
	shared *delivery.Subscription
	logger *slog.Logger
	out    chan *message.Message
	slots  chan struct{}

	// Closing has three stages. When fetching ends, nothing new is started. When life ends,
	// the handlers' contexts are cancelled. When patience ends, they are left behind.
	fetching, life, patience context.Context
	release                  func()

	sessions    sync.WaitGroup
	newSuspect  chan struct{}
	hadSuspects atomic.Bool
	drained     chan struct{}
}

func (s *Subscriber) newSubscription(ctx context.Context, topic string) (*subscription, error) {
	config := s.config.AMQP
	params := amqp.BuildTopologyParams{
		Topic: topic, QueueName: config.Queue.GenerateName(topic),
		ExchangeName: config.Exchange.GenerateName(topic), RoutingKey: config.QueueBind.GenerateRoutingKey(topic),
	}
	queue, err := s.client.newWorkQueue(topic, params.QueueName, config)
	if err != nil {
		return nil, err
	}
	if params.ExchangeName != "" {
		if err := checkDestination(topology.Destination{Exchange: params.ExchangeName, RoutingKey: params.RoutingKey}); err != nil {
			return nil, fmt.Errorf("subscribe to topic %.60q: %w", topic, err)
		}
	}
	queue.expect(s.tiers)
	sub := &subscription{
		Subscriber: s, queue: queue, params: params, shared: queue.newSubscription(),
		logger: s.client.config.Logger.With("queue", queue.name),
		out:    make(chan *message.Message), slots: make(chan struct{}, s.config.Concurrency),
		newSuspect: make(chan struct{}, 1), drained: make(chan struct{}),
	}

	fetching, stopFetching := context.WithCancel(ctx)
	life, endLife := context.WithCancel(context.WithoutCancel(ctx))
	patience, endPatience := context.WithCancel(context.Background())
	unlink := context.AfterFunc(s.closing, stopFetching)
	context.AfterFunc(fetching, func() {
		_ = sleep(life, s.config.DrainTimeout)
		endLife()
		_ = sleep(patience, farewell)
		endPatience()
	})
	sub.fetching, sub.life, sub.patience = fetching, life, patience
	sub.release = func() {
		unlink()
		stopFetching()
		endLife()
		endPatience()
	}
	return sub, nil
}

func (s *subscription) stopping() bool { return s.fetching.Err() != nil || s.closing.Err() != nil }

// open declares everything that the subscription needs, unless that was done after since.
func (s *subscription) open(ctx context.Context, since time.Time) (*session, error) {
	conn, err := s.link.Conn(ctx)
	if err != nil {
		return nil, err
	}
	if err := link.Do(ctx, func() error { return s.buildTopology(conn) }); err != nil {
		return nil, err
	}
	// A tier with no leader answers no declare, and must not keep its work queue from being read.
	// Each copy declares what it needs anyway.
	preparing, cancel := context.WithTimeout(ctx, prepareWait)
	defer cancel()
	if err := s.queue.prepare(preparing, since); errors.Is(err, topology.ErrDrift) || errors.Is(err, topology.ErrMissing) {
		return nil, err
	} else if err != nil && ctx.Err() == nil {
		s.logger.Warn("cannot declare every tier yet; consuming anyway", "error", err)
	}
	return s.openSession(ctx, conn)
}

func (s *subscription) buildTopology(conn *amqp091.Connection) error {
	config := s.config.AMQP
	err := link.OnChannel(conn, func(ch *amqp091.Channel) error {
		return topologyBuilder(config).BuildTopology(ch, s.params, config, watermill.NewSlogLogger(s.logger))
	})
	queue := topology.Queue{Name: s.queue.name, Arguments: config.Queue.Arguments}
	if link.HasCode(err, amqp091.AccessRefused) && topology.Exists(conn, topology.Plan{Queues: []topology.Queue{queue}}) == nil {
		return nil // someone else declares for this login
	}
	return topology.Explain(queue, err)
}

func (s *subscription) run(current *session) {
	s.client.mu.Lock()
	s.client.subscriptions[s] = struct{}{}
	s.client.mu.Unlock()
	defer s.finish()
	if !s.queue.ephemeral() {
		s.sessions.Go(s.trySuspects)
	}

	for pause := minReopenPause; ; pause = min(2*pause, maxReopenPause) {
		var err error
		if current == nil {
			current, err = s.open(s.fetching, time.Now())
		}
		if err == nil {
			opened := time.Now()
			err = current.consume()
			if current.delivered || time.Since(opened) > time.Second {
				pause = minReopenPause
			}
			s.sessions.Go(current.retire)
			current = nil
		}
		if s.stopping() {
			return
		}
		s.logger.Warn("not consuming; trying again", "error", err)
		if sleep(s.fetching, pause) != nil {
			return
		}
	}
}

// finish closes the output channel last of all. The router then closes the handler's
// publisher, which any handler that is still draining may share.
func (s *subscription) finish() {
	s.sessions.Wait()
	close(s.drained)
	s.handBackSuspects()

	c := s.client
	c.mu.Lock()
	delete(c.subscriptions, s)
	var siblings []*subscription
	for sibling := range c.subscriptions {
		if sibling.stopping() {
			siblings = append(siblings, sibling)
		}
	}
	c.mu.Unlock()
	for _, sibling := range siblings {
		<-sibling.drained
	}
	s.release()
	close(s.out)
}
