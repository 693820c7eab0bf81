package millpondtest

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/rabbitmq"
)

type subscriber struct {
	pond      *Pond
	amqp      amqp.Config
	scheduler *scheduler.Subscriber
}

// NewSubscriber returns a subscriber on the same scheduler as the real one.
func (p *Pond) NewSubscriber(config millpond.SubscriberConfig) (millpond.Subscriber, error) {
	config.AMQP = amqpconfig.Or(config.AMQP, p.amqp)
	settings, err := amqpconfig.Settings(config.AMQP, config.Concurrency, config.Prefetch, config.DrainTimeout)
	if err == nil && p.group.Draining() {
		err = errClosed
	}
	if err != nil {
		return nil, fmt.Errorf("millpond: %w", err)
	}
	return &subscriber{p, config.AMQP, p.group.NewSubscriber(settings)}, nil
}

func (s *subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	q, err := s.declare(topic)
	if err != nil {
		return nil, err
	}
	policies := s.pond.policies
	sub := &scheduler.Subscription{Topic: topic, Queue: q.name, OnOutcome: policies.Report, PolicyOf: policies.Of, Orders: policies.Orders(), Logger: policies.Logger()}
	return s.scheduler.Subscribe(ctx, sub, func(_ context.Context, session *scheduler.Session) (scheduler.Channel, error) {
		return &channel{pond: s.pond, queue: q, amqp: s.amqp, session: session, unacked: map[*fetched]struct{}{}}, nil
	}, func() {})
}

func (s *subscriber) SubscribeInitialize(topic string) error {
	_, err := s.declare(topic)
	return err
}

func (s *subscriber) declare(topic string) (*queue, error) {
	if s.scheduler.Closed() {
		return nil, rabbitmq.ErrClosed
	}
	params, err := amqpconfig.Source(s.amqp, topic)
	if err != nil {
		return nil, err
	}
	return s.pond.declare(params.QueueName, params.ExchangeName, s.amqp.Exchange.Type, params.RoutingKey), nil
}

func (s *subscriber) IsConnected() bool { return !s.scheduler.Closed() }

func (s *subscriber) Close() error {
	s.scheduler.Close()
	return nil
}
