package millpondtest

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

type subscriber struct {
	pond    *Pond
	config  millpond.SubscriberConfig
	closing context.Context
	close   context.CancelFunc
}

// NewSubscriber returns a subscriber that settles messages as the real one does.
func (p *Pond) NewSubscriber(config millpond.SubscriberConfig) (millpond.Subscriber, error) {
	config.AMQP = orElse(config.AMQP, p.amqp)
	s := &subscriber{pond: p, config: config}
	s.closing, s.close = context.WithCancel(p.life)
	return s, nil
}

func (s *subscriber) Close() error {
	s.close()
	return nil
}

func (s *subscriber) SubscribeInitialize(topic string) error {
	s.declare(topic)
	return nil
}

func (s *subscriber) declare(topic string) (queue string) {
	config := s.config.AMQP
	queue = config.Queue.GenerateName(topic)
	s.pond.declare(binding{config.Exchange.GenerateName(topic), config.Exchange.Type, config.QueueBind.GenerateRoutingKey(topic), queue})
	return queue
}

func (s *subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	name := s.declare(topic)
	fetching, stop := context.WithCancel(ctx)
	context.AfterFunc(s.closing, stop)
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	sub := &subscription{
		pond: s.pond, queue: s.config.AMQP.Queue, fetching: fetching, life: life, out: make(chan *message.Message),
		shared: &delivery.Subscription{Topic: topic, Queue: name, OnOutcome: s.pond.Report},
	}
	s.pond.running.Go(func() {
		defer close(sub.out)
		defer end()
		inFlight := sub.fetch(max(s.config.Concurrency, 1))
		defer time.AfterFunc(cmp.Or(s.config.DrainTimeout, 10*time.Second), end).Stop()
		inFlight.Wait()
	})
	return sub.out, nil
}

type subscription struct {
	pond           *Pond
	queue          amqp.QueueConfig
	shared         *delivery.Subscription
	fetching, life context.Context
	out            chan *message.Message
}

func (s *subscription) fetch(concurrency int) *sync.WaitGroup {
	var inFlight sync.WaitGroup
	finished := make(chan struct{}, concurrency)
	for busy := 0; s.fetching.Err() == nil; {
		flow, changed := s.shared.Flow()
		var arrival <-chan struct{}
		if busy < [...]int{delivery.FlowFull: concurrency, delivery.FlowOne: 1, delivery.FlowNone: 0}[flow] {
			var next stored
			if next, arrival = s.pond.pop(s.shared.Queue); arrival == nil {
				busy++
				settle := s.hand(next)
				inFlight.Go(func() {
					settle()
					finished <- struct{}{}
				})
				continue
			}
		}
		select {
		case <-finished:
			busy--
		case <-arrival:
		case <-changed:
		case <-s.fetching.Done():
		}
	}
	return &inFlight
}

func (s *subscription) hand(next stored) (settle func()) {
	d := delivery.New(s.life, delivery.Source{Subscription: s.shared, Broker: inHand{s, next}, Record: next.record, RoutingKey: next.routingKey})
	ctx, cancel := context.WithCancel(s.life)
	msg := next.clone()
	d.Offer(ctx, msg)
	select {
	case s.out <- msg:
	case <-s.fetching.Done():
		cancel()
	}
	return func() {
		defer cancel()
		if !d.Settle(d.Await(ctx)) {
			s.pond.push(s.shared.Queue, next)
		}
	}
}
