package delivery

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// An ack that comes before any of our middlewares has run has two readings: there is none
// on this handler, or something like InstantAck sits in front of it. Each subscription
// learns which it is.
const (
	habitUnknown int32 = iota
	acksLast
	acksEarly
)

var entryGrace = [...]time.Duration{habitUnknown: 500 * time.Millisecond, acksLast: 0, acksEarly: 30 * time.Second}

// These two keep Settle's hands off a delivery that a chain may yet enter.
var (
	errAckedUnseen = errors.New("acked before any middleware ran")
	errLeftUnseen  = errors.New("left before any middleware ran")
)

// verdict is a message's Acked and Nacked channels.
type verdict struct{ acked, nacked <-chan struct{} }

func verdictOf(msg *message.Message) verdict { return verdict{msg.Acked(), msg.Nacked()} }

func (v verdict) wait() error {
	select {
	case <-v.acked:
		return nil
	case <-v.nacked:
		return ErrNacked
	}
}

// Await blocks until the message is acked or nacked and the middlewares have returned, or
// until ctx ends with the message in no middleware's hands. Pass its result to [Delivery.Settle].
func (d *Delivery) Await(ctx context.Context) error {
	select {
	case <-d.first.acked:
	case <-d.first.nacked:
	case <-ctx.Done():
	}
	if err := d.awaitChain(ctx); err != nil {
		return err
	}
	verdict := d.last.wait()
	d.mu.Lock()
	defer d.mu.Unlock()
	// The chain's error is the better verdict, unless an outer middleware has dealt with it.
	if verdict != nil || d.ackedEarly || errors.Is(d.chainErr, ErrInterrupted) {
		return cmp.Or(d.chainErr, verdict)
	}
	return nil
}

// awaitChain returns nil once a chain has run, and otherwise the verdict on a message that none saw.
func (d *Delivery) awaitChain(ctx context.Context) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	habit := &d.Subscription.ackHabit
	if grace := entryGrace[habit.Load()]; d.phase == unseen && grace > 0 && isClosed(d.first.acked) {
		ctx, cancel := context.WithTimeout(ctx, grace)
		defer cancel()
		d.awaitStep(ctx.Done())
		if d.phase == unseen && errors.Is(ctx.Err(), context.Canceled) {
			return errLeftUnseen
		}
	}
	for d.phase == running {
		d.awaitStep(nil)
	}
	switch {
	case d.phase == ended:
		return nil
	case isClosed(d.first.acked):
		habit.CompareAndSwap(habitUnknown, acksLast)
		d.setPhase(settled)
		return errAckedUnseen
	case isClosed(d.first.nacked):
		return ErrNacked
	}
	return errLeftUnseen
}

// awaitStep needs d.mu, and releases it while it waits.
func (d *Delivery) awaitStep(giveUp <-chan struct{}) {
	stepped := make(chan struct{})
	d.stepped = stepped
	d.mu.Unlock()
	defer d.mu.Lock()
	select {
	case <-stepped:
	case <-giveUp:
	}
}

// Settle lets the middlewares act on the verdict, reports the outcome, and says whether
// the original may be acked. If not, it must stay unsettled until its channel closes.
func (d *Delivery) Settle(verdict error) (ack bool) {
	switch {
	case errors.Is(verdict, errAckedUnseen):
		return true
	case errors.Is(verdict, errLeftUnseen):
		return false
	}
	return d.finish(verdict)
}

// watch finishes a delivery whose subscriber settles by itself.
func (d *Delivery) watch(v verdict) {
	verdict := v.wait()
	if d.requeued = verdict != nil && !d.ackedGone; d.requeued && d.OnLateNack != nil {
		d.OnLateNack()
	}
	d.finish(verdict)
}

func (d *Delivery) runSteps(err error) error {
	for _, step := range d.steps {
		err = step(err)
	}
	d.steps = nil
	return err
}

func (d *Delivery) finish(err error) (ack bool) {
	err = d.runSteps(err)
	if err != nil && d.owned && !d.Resolved() {
		// No middleware took it. A requeue would spin, and count toward a delivery limit.
		err = d.PutOff(err)
	}
	ack = err == nil || d.Resolved()
	if !ack {
		d.fate = fate{kind: Interrupted, err: err}
	}
	d.report()
	return ack
}

func (d *Delivery) report() {
	sub := d.Subscription
	if sub.OnOutcome == nil || (d.msg == nil && d.Broker == nil) {
		return
	}
	outcome := Outcome{Kind: cmp.Or(d.fate.kind, Handled), Err: d.fate.err, Delay: d.fate.delay}
	outcome.Handler, outcome.Queue = sub.Handler(), sub.Queue
	if outcome.Message = d.msg; d.msg == nil {
		outcome.Message = d.Received()
	}
	outcome.Retry, outcome.Due, outcome.Replayed = d.Record.Retries, d.Record.Due, !d.Record.Replayed.IsZero()
	if outcome.Started, outcome.Duration = d.started, d.took; d.started.IsZero() {
		outcome.Started = time.Now()
	}
	sub.OnOutcome(outcome)
}
