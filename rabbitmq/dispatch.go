package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// job is one delivery on its way through a session.
type job struct {
	inHand
	session *session
	record  delivery.Record
	marked  bool
	// turn ends the job's claim on a handler slot. It is nil if there is none.
	turn     func()
	turnOver atomic.Bool
}

func (s *session) newJob(d *amqp091.Delivery) *job {
	s.acks.track(d.DeliveryTag)
	s.delivered = true
	j := &job{
		inHand:  inHand{arrival: arrive(*d, s.queue.name), queue: s.queue, returning: s.returning},
		session: s, record: wire.Resume(d, s.queue.name),
	}
	if j.marked = (d.Redelivered || j.record.Suspicions > 0) && !s.queue.ephemeral(); j.marked {
		s.marked.Store(j, nil)
	}
	return j
}

func (j *job) ack() {
	if j.marked {
		j.session.marked.Delete(j)
	}
	j.session.acks.ack(j.DeliveryTag)
}

// receive returns once the delivery is with a handler, or is being dealt with aside.
func (s *session) receive(d *amqp091.Delivery) {
	j := s.newJob(d)
	if s.returning() || j.setAsideIfSuspect(d) || !s.takeSlot() {
		return
	}
	if !s.client.solitude.join(s.fetching) {
		<-s.slots
		return
	}
	j.turn = s.endSharedTurn
	j.hand()
}

func (s *subscription) takeSlot() bool {
	select {
	case s.slots <- struct{}{}:
		return true
	case <-s.fetching.Done():
		return false
	}
}

func (s *subscription) endSharedTurn() {
	s.client.solitude.part()
	<-s.slots
}

func (j *job) endTurn() {
	if j.turn != nil && !j.turnOver.Swap(true) {
		j.turn()
	}
}

// hand gives the message to the router, and settles it in the background.
func (j *job) hand() {
	s := j.session
	msg, err := s.queue.marshaler.decode(j.arrival)
	if err != nil {
		j.park(undecodable(err))
		return
	}
	j.uuid = msg.UUID
	if j.Redelivered || j.record.Suspicions > 0 {
		msg.Metadata.Set(amqp.MetadataRedeliveredKey, "true")
	}
	if s.config.Concurrency > 1 { // at 1, not even outer middleware may overlap
		j.handlerDone = j.endTurn
	}
	d := delivery.New(s.alive, j.source(s.shared, j.record))
	ctx, cancel := context.WithCancel(s.life)
	d.Offer(j.context(ctx), msg)

	if !s.returning() {
		select {
		case s.out <- msg:
			s.settleInBackground(func() {
				defer cancel()
				j.settle(d)
			})
			return
		case <-s.fetching.Done():
		}
	}
	cancel()
	j.endTurn()
}

// settleInBackground reuses an idle goroutine, whose stack has already grown, if there is one.
func (s *session) settleInBackground(settle func()) {
	s.inFlight.Add(1)
	select {
	case s.settlers <- settle:
	default:
		go func() {
			for ; settle != nil; settle = <-s.settlers {
				settle()
				s.inFlight.Done()
			}
		}()
	}
}

func undecodable(err error) error { return fmt.Errorf("cannot decode the message: %w", err) }

func (j *job) settle(d *delivery.Delivery) {
	s := j.session
	defer j.endTurn()
	verdict := d.Await(s.life)
	if j.handlerDone != nil {
		j.handlerDone()
	}
	switch {
	case s.config.AMQP.Consume.NoRequeueOnNack && errors.Is(verdict, delivery.ErrNacked) && !d.Managed() && !s.returning():
		s.marked.Delete(j)
		s.acks.reject(j.DeliveryTag) // no policy applies, and the config asks for this
	case d.Settle(verdict):
		j.ack()
	}
}

// park settles, in the background, a delivery that no handler can be given.
func (j *job) park(cause error) {
	j.unhurried = true
	j.endTurn()
	j.session.inFlight.Go(func() { j.settleUnseen(func(d *delivery.Delivery) error { return d.Park(cause) }) })
}

func (j *job) settleUnseen(resolve func(*delivery.Delivery) error) {
	d := delivery.New(j.session.alive, j.source(j.session.shared, j.record))
	if d.Settle(resolve(d)) {
		j.ack()
	}
}
