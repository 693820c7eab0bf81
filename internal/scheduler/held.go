package scheduler

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// held is a delivery whose ack is ours to give, and its own settler.
type held struct {
	Delivery
	fetched       Fetched
	size          int
	hasID         bool
	mustNotReturn bool
	atRisk        int
	divert        func(*Delivery) error
	session       *Session
	consumer      *consumer // nil for a suspect, which is fetched alone
	decoded       *message.Message
	ctx           deliveryContext
	key           string    // in an ordered queue
	arrived       time.Time // there
	keyErr        error
	// Under a rate, limited says that limitKey has been read, and reserved is the start that the call has been given.
	limitKey string
	limited  bool
	reserved time.Time
	// ended, if set, is closed once the delivery has been settled or left.
	ended chan struct{}

	// The scheduler's lock guards the rest.
	inSlot      bool
	awaitingAck time.Time // since when only a copy, or a wait, has kept it from its ack
	remembered  *earlierCall
	earlier     *earlierCall // to be consulted at its turn
	place       place
	sequence    uint64 // among the messages of batches
	joined      bool
}

func (session *Session) newHeld(a Arrival) *held {
	h := &held{
		Source: a.Source, Subscription: session.scheduler.sub, session: session, fetched: a.Fetched, divert: a.Divert,
		size: a.Size, hasID: a.HasID, mustNotReturn: a.MustNotReturn, atRisk: a.AtRisk,
	}
	h.Broker, h.settler = a.Fetched, h
	return h
}

// renewed returns the delivery as it arrived.
func (h *held) renewed() *held {
	again := h.session.newHeld(Arrival{Source: h.Source, Fetched: h.fetched, Size: h.size, HasID: h.hasID, MustNotReturn: h.mustNotReturn, AtRisk: h.atRisk})
	again.consumer, again.Prepared, again.key, again.keyErr = h.consumer, h.Prepared, h.key, h.keyErr
	again.arrived, again.limitKey, again.limited = h.arrived, h.limitKey, h.limited
	return again
}

// whenEnded needs the scheduler's lock, and a delivery that has not been removed.
func (h *held) whenEnded() chan struct{} {
	if h.ended == nil {
		h.ended = make(chan struct{})
	}
	return h.ended
}

func (h *held) copyCtx() context.Context { return h.session.ctx }

func (h *held) returning(*Delivery) bool {
	return h.session.ctx.Err() != nil || h.session.scheduler.stopping()
}

func (h *held) run(d *Delivery, pass message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	exited := true
	defer func() {
		if d.leave(returned); exited { // by Goexit, so the router gives no verdict
			h.decoded.Nack()
		}
	}()
	if isClosed(d.acked) && h.takeSlotAgain() != nil {
		d.result, exited = ErrInterrupted, false
		return nil, ErrInterrupted
	}
	if h.Subscription.Orders != nil {
		if may, err := h.mayRunInOrder(); !may {
			d.result, exited = err, false
			return nil, err
		}
	}
	outputs, err := pass(msg)
	exited = false
	return outputs, err
}

// decode reports whether the message is one for the router.
func (h *held) decode() bool {
	if h.decoded == nil && h.divert == nil {
		var err error
		if h.decoded, err = h.fetched.Decode(); err != nil {
			h.divert = func(d *Delivery) error { return d.Park(Undecodable(err)) }
		}
	}
	return h.divert == nil
}

// Undecodable is the reason for parking a message that its marshaler refused.
func Undecodable(err error) error { return fmt.Errorf("cannot decode the message: %w", err) }

// call hands the message to the router, and returns how it ended.
func (s *scheduler) call(h *held) error {
	if !h.decode() {
		return h.divert(&h.Delivery)
	}
	if h.keyErr != nil && s.sub.policy() != nil {
		return h.Fail(h.keyErr)
	}
	msg := h.decoded
	h.mu.Lock()
	h.ctx.Context, h.cancel = context.WithCancelCause(s.handlerCtx)
	h.mu.Unlock()
	defer h.cancel(nil)
	h.ctx.delivery, h.acked, h.nacked = &h.Delivery, msg.Acked(), msg.Nacked()
	msg.SetContext(&h.ctx)
	if !s.offer(h) {
		return ErrInterrupted
	}

	verdict := h.awaitVerdict(s.handlerCtx.Done(), func() {
		s.update(func() {
			s.freeSlot(h)
			s.markAwaitingAck(h, time.Now().Add(-longWait))
		})
	})
	if h.msg != nil || h.Returning() || verdict == nil && s.sub.Orders == nil {
		return verdict
	}
	if s.sub.names.Load() == nil {
		s.sub.belongsTo(msg.Context())
	}
	if !h.session.checkOrder() || verdict == nil {
		return verdict
	}
	if s.DropNacked && s.sub.policy() == nil {
		return errDropped
	}
	return h.Fail(verdict)
}

var errDropped = errors.New("dropped")

// offer never sends on a closed channel, as that is closed only once offering has ended.
func (s *scheduler) offer(h *held) bool {
	s.offering.RLock()
	defer s.offering.RUnlock()
	ctx := s.fetchCtx
	if h.mustNotReturn && s.sub.Handler() != "" { // a router goes on reading while it closes
		ctx = s.handlerCtx
	}
	if ctx.Err() != nil {
		return false
	}
	select {
	case s.out <- h.decoded:
		return true
	case <-ctx.Done():
		return false
	}
}

// settle takes the end of a call, and returns without waiting for a store or the broker.
func (s *scheduler) settle(h *held, err error) {
	err = h.decide(0, err)
	if h.fate.kind == postponed && h.consumer != nil {
		s.postpone(h, s.sub.pauseBeforeNextTry())
		return
	}
	h.discardPrepared()
	if h.consumer != nil && h.waitsInPlace() {
		s.postpone(h, h.beginWaitInPlace())
		return
	}
	switch {
	case h.fate.kind == postponed: // a suspect, which must not run in company
		err = h.putOffInstead()
	case err != nil && !h.Resolved() && !errors.Is(err, errDropped):
		// No middleware took it. A requeue would spin, and count toward a delivery limit.
		err = h.PutOff(err)
	}
	if h.key != "" {
		s.mu.Lock()
		if k := h.place.key; k != nil {
			err = k.decided(h, err)
		}
		if !h.inSlot { // or else its own worker starts the next
			s.dispatch()
		}
		s.mu.Unlock()
	}
	h.whenStepsEnd(func() {
		if h.fate.copy == nil && h.place.isSaved() {
			s.finish(h, err)
			return
		}
		go func() {
			s.update(func() { s.markAwaitingAck(h, time.Now()) })
			s.finish(h, err)
		}()
	})
}

func (s *scheduler) finish(h *held, err error) {
	dropped := errors.Is(err, errDropped)
	if h.fate.copy != nil && !h.awaitSaved() {
		h.fate, err = fate{}, ErrInterrupted
	}
	acked := !dropped && h.carryOut(err) == nil
	if acked && h.fate.copy != nil && h.place.key != nil {
		s.update(func() { h.place.key.copied(h) })
	}
	if dropped {
		h.fetched.Drop()
	} else if acked && h.awaitSaved() {
		h.fetched.Ack()
	}
	s.update(func() {
		if acked {
			h.session.noteAck(h)
		}
		if h.consumer != nil && (acked || dropped) {
			h.consumer.unacked--
		}
		if acked && s.recordsInPlace != nil {
			delete(s.recordsInPlace, h.Fingerprint)
		}
		s.remove(h, acked)
	})
}

func (d *Delivery) discardPrepared() {
	if d.Prepared != nil {
		d.Prepared.Discard(d)
		d.Prepared = nil
	}
}

func asDuplicate(why error) func(*Delivery) error {
	return func(d *Delivery) error {
		d.Resolve(delivery.Duplicate, why)
		return nil
	}
}
