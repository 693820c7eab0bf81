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

const maxAckBatch = 256

// session is a subscription's time on one AMQP channel.
type session struct {
	*subscription
	channel  *amqp091.Channel
	closed   chan *amqp091.Error
	acks     acker
	inFlight sync.WaitGroup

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
	return &session{
		subscription: s, channel: ch, closed: ch.NotifyClose(make(chan *amqp091.Error, 1)),
		// Waiting acks may take up half of what the handlers leave of the prefetch.
		acks: acker{channel: ch, batch: min((s.prefetch-s.config.Concurrency)/2, maxAckBatch)},
		tag:  cmp.Or(s.config.AMQP.Consume.Consumer, "millpond-"+uuid.NewString()),
	}, nil
}

func (s *subscription) openSession(ctx context.Context, conn *amqp091.Connection) (*session, error) {
	return link.Await(ctx, func() (*session, error) {
		session, err := s.newSession(conn)
		if err != nil {
			return nil, err
		}
		flow, _ := s.shared.Flow()
		if err = cmp.Or(session.startConsumer(flow), ctx.Err()); err != nil {
			_ = session.channel.Close()
		}
		return session, err
	})
}

func (s *session) startConsumer(flow delivery.Flow) (err error) {
	prefetch := s.prefetch
	switch s.flow = flow; {
	case s.queue.config.AutoDelete:
	case flow == delivery.FlowNone:
		return nil
	case flow == delivery.FlowOne:
		prefetch = 1
	}
	// Never global: quorum queues refuse that, and there is one consumer on the channel.
	if err := s.channel.Qos(prefetch, 0, false); err != nil {
		return err
	}
	config := s.config.AMQP.Consume
	s.deliveries, err = s.channel.Consume(s.queue.name, s.tag, false, config.Exclusive, config.NoLocal, false, config.Arguments)
	return err
}

// changeFlow replaces the consumer. What it had fetched goes on to the brake, which puts it off.
func (s *session) changeFlow(flow delivery.Flow) error {
	if s.queue.config.AutoDelete { // cancelling its consumer would delete it
		s.flow = flow
		return nil
	}
	if s.deliveries != nil {
		if err := link.Do(s.fetching, func() error { return s.channel.Cancel(s.tag, false) }); err != nil {
			return err
		}
		for d := range s.deliveries {
			s.receive(&d)
		}
		s.deliveries = nil
	}
	return link.Do(s.fetching, func() error { return s.startConsumer(flow) })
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
		case err := <-s.closed:
			return cmp.Or(err, amqp091.ErrClosed)
		case <-s.fetching.Done():
		}
	}
	return nil
}

func (s *session) returning() bool { return s.stopping() || s.channel.IsClosed() }

// retire keeps the channel open for the acks of running handlers. Closing it then returns
// whatever is left unsettled, with no nack that could spin.
func (s *session) retire() {
	if !s.queue.config.AutoDelete { // its last consumer takes it along, retries and all
		_ = s.channel.Cancel(s.tag, true)
	}
	_ = s.awaitInFlight()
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
