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
	acksAlone
	acksEarly
)

var entryGrace = [...]time.Duration{habitUnknown: 100 * time.Millisecond, acksAlone: 0, acksEarly: time.Second}

// Await blocks until msg is acked or nacked and the middlewares have returned, or until
// ctx ends with the message in no middleware's hands. Pass its verdict to [Delivery.Settle].
func (d *Delivery) Await(ctx context.Context, msg *message.Message) error {
	select {
	case <-msg.Acked():
	case <-msg.Nacked():
	case <-ctx.Done():
		if !d.Managed() {
			return ErrInterrupted
		}
	}
	verdict := awaitVerdict(msg)

	d.mu.Lock()
	defer d.mu.Unlock()
	habit := &d.Subscription.ackHabit
	if grace := entryGrace[habit.Load()]; d.phase == unseen && verdict == nil && grace > 0 {
		d.awaitStep(time.After(grace))
		if d.phase == unseen {
			habit.CompareAndSwap(habitUnknown, acksAlone)
		}
	}
	for d.phase == running {
		d.awaitStep(nil)
	}
	if d.phase == unseen {
		d.setPhase(settled)
		if verdict == nil {
			return errUnseen
		}
		return verdict
	}
	// The chain's error is the better verdict, unless an outer middleware has dealt with it.
	if verdict != nil || d.ackedEarly || errors.Is(d.chainErr, ErrInterrupted) {
		return cmp.Or(d.chainErr, verdict)
	}
	return nil
}

// errUnseen keeps Settle's hands off a delivery that a chain may yet enter.
var errUnseen = errors.New("acked before any middleware ran")

// awaitStep needs d.mu, and releases it while it waits.
func (d *Delivery) awaitStep(timeout <-chan time.Time) {
	stepped := make(chan struct{})
	d.stepped = stepped
	d.mu.Unlock()
	defer d.mu.Lock()
	select {
	case <-stepped:
	case <-timeout:
	}
}

func awaitVerdict(msg *message.Message) error {
	select {
	case <-msg.Acked():
		return nil
	case <-msg.Nacked():
		return ErrNacked
	}
}

// Settle lets the middlewares act on the verdict, reports the outcome, and says whether
// the original may be acked. If not, it must stay unsettled until its channel closes.
func (d *Delivery) Settle(verdict error) (ack bool) {
	switch {
	case errors.Is(verdict, errUnseen):
		return true
	case verdict == ErrInterrupted && !d.Managed(): //nolint:errorlint // Await's own value
		return false
	}
	return d.finish(verdict)
}

// watch finishes a delivery whose subscriber settles by itself.
func (d *Delivery) watch(msg *message.Message) {
	verdict := awaitVerdict(msg)
	if d.requeued = verdict != nil; d.requeued && d.OnLateNack != nil {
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
		d.outcome = Outcome{Kind: Interrupted, Err: err}
	}
	d.report()
	return ack
}

func (d *Delivery) report() {
	sub := d.Subscription
	if sub.OnOutcome == nil || (d.msg == nil && d.Broker == nil) {
		return
	}
	outcome := d.outcome
	outcome.Kind = cmp.Or(outcome.Kind, Handled)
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
