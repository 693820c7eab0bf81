package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/google/uuid"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// session is a subscription's time on one AMQP channel.
type session struct {
	*subscription
	channel  *amqp091.Channel
	acks     acker
	inFlight sync.WaitGroup
	settlers chan func()
	// alive ends with the channel or with the subscription's life. A copy is pointless after that.
	alive context.Context
	// marked holds the unsettled jobs that one more redelivery would make suspects.
	marked sync.Map

	tag        string
	delivered  bool
	flow       delivery.Flow
	deliveries <-chan amqp091.Delivery // nil while there is no consumer
}

func (s *subscription) newSession(conn *amqp091.Connection) (*session, error) {
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	alive, end := context.WithCancelCause(s.life)
	closed := ch.NotifyClose(make(chan *amqp091.Error, 1))
	go func() { end(cmp.Or(<-closed, amqp091.ErrClosed)) }()
	return &session{
		subscription: s, channel: ch, alive: alive, settlers: make(chan func()),
		acks: acker{channel: ch, spare: (s.prefetch - s.config.Concurrency) * 3 / 4},
		tag:  s.newTag(),
	}, nil
}

func (s *subscription) newTag() string {
	return cmp.Or(s.config.AMQP.Consume.Consumer, "millpond-"+uuid.NewString())
}

func (s *subscription) openSession(ctx context.Context, conn *amqp091.Connection) (*session, error) {
	return link.Await(ctx, func() (*session, error) {
		session, err := s.newSession(conn)
		if err != nil {
			return nil, err
		}
		session.flow, _ = s.shared.Flow()
		session.deliveries, err = session.startConsumer(session.flow)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			_ = session.channel.Close()
		}
		return session, err
	})
}

func (s *session) startConsumer(flow delivery.Flow) (<-chan amqp091.Delivery, error) {
	prefetch := s.prefetch
	switch {
	case s.queue.config.AutoDelete:
	case flow == delivery.FlowNone:
		return nil, nil
	case flow == delivery.FlowOne:
		prefetch = 1
	}
	// Never global: quorum queues refuse that, and there is one consumer on the channel.
	if err := s.channel.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	config := s.config.AMQP.Consume
	return s.channel.Consume(s.queue.name, s.tag, false, config.Exclusive, config.NoLocal, false, config.Arguments)
}

// stopConsumer receives whatever was fetched before the cancel.
func (s *session) stopConsumer(ctx context.Context) error {
	deliveries := s.deliveries
	if s.deliveries = nil; deliveries == nil {
		return nil
	}
	if err := link.Do(ctx, func() error { return s.channel.Cancel(s.tag, false) }); err != nil {
		return err
	}
	for d := range deliveries {
		s.receive(&d)
	}
	return nil
}

// changeFlow replaces the consumer. What it had fetched goes on to the brake, which puts it off.
func (s *session) changeFlow(flow delivery.Flow) error {
	if s.queue.config.AutoDelete { // cancelling its consumer would delete it
		s.flow = flow
		return nil
	}
	err := s.stopConsumer(s.fetching)
	if err != nil {
		return err
	}
	s.flow, s.tag = flow, s.newTag() // a quorum queue mistakes a reused tag for the cancelled consumer
	s.deliveries, err = link.Await(s.fetching, func() (<-chan amqp091.Delivery, error) { return s.startConsumer(flow) })
	return err
}

// consume returns when the subscription is stopping or the consumer has gone.
func (s *session) consume() error {
	flow, changed := s.shared.Flow()
	for !s.stopping() {
		if flow != s.flow {
			if err := s.changeFlow(flow); err != nil {
				return err
			}
		}
		deliveries := s.deliveries
		if flow == delivery.FlowNone {
			deliveries = nil
		}
		select {
		case d, ok := <-deliveries:
			if !ok {
				return errors.New("the broker ended the consumer: its queue was deleted or moved, or the channel closed")
			}
			s.receive(&d)
		case <-changed:
			flow, changed = s.shared.Flow()
		case <-s.alive.Done():
			return context.Cause(s.alive)
		case <-s.fetching.Done():
		}
	}
	return nil
}

func (s *session) returning() bool { return s.stopping() || s.channel.IsClosed() }

// retire keeps the channel open for the acks of running handlers. Closing it then returns
// whatever is left unsettled, with no nack that could spin.
func (s *session) retire() {
	// An auto-delete queue would go with its last consumer, while retries are still being stored.
	if !s.queue.config.AutoDelete {
		ctx, cancel := context.WithTimeout(s.alive, farewell)
		defer cancel()
		_ = s.stopConsumer(ctx)
	}
	close(s.settlers)
	_ = s.awaitInFlight()
	s.clearMarked()
	s.acks.flush()
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	_ = link.Do(ctx, s.channel.Close)
}

func (s *session) awaitInFlight() error {
	return link.Do(s.patience, func() error {
		s.inFlight.Wait()
		return nil
	})
}
