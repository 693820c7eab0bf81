package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	shortPutOffs  = 5
	minStorePause = 100 * time.Millisecond
	maxStorePause = 5 * time.Second

	// postponed is no outcome: the message is tried again where it is.
	postponed delivery.Kind = "postponed"
)

// fate is what a middleware has decided. With no kind, the message was handled or has failed undecided.
type fate struct {
	kind delivery.Kind
	err  error
	copy *pendingCopy
}

// pendingCopy must be stored before the original is acked: by keep if that is set, and else to wait.
type pendingCopy struct {
	record delivery.Record
	wait   Wait
	keep   KeepFunc
}

// KeepFunc stores a message that is given up, and says how.
type KeepFunc func(context.Context, delivery.Record) (delivery.Kind, error)

// Resolved reports whether a middleware has decided the message's fate.
func (d *Delivery) Resolved() bool { return d.fate.kind != "" }

// Resolve decides that the message is done with and needs no copy.
func (d *Delivery) Resolve(kind delivery.Kind, cause error) { d.fate = fate{kind: kind, err: cause} }

// Postpone decides that the message keeps its place, and is tried again once the subscription flows.
func (d *Delivery) Postpone(cause error) error {
	if d.Returning() {
		return ErrInterrupted
	}
	d.Resolve(postponed, cause)
	return nil
}

func (d *Delivery) putOffInstead() error {
	cause := d.fate.err
	d.fate = fate{}
	return d.PutOff(cause)
}

// Delay decides on a copy that returns later and carries record. It fails only with
// [ErrInterrupted] or [ErrNoBroker], and the message is then still the broker's.
func (d *Delivery) Delay(kind delivery.Kind, cause error, wait Wait, record delivery.Record) error {
	switch {
	case d.Broker == nil:
		time.Sleep(minStorePause) // a nack follows, and may bring it straight back
		return errors.Join(cause, ErrNoBroker)
	case d.Returning():
		return ErrInterrupted
	}
	record.Replayed = time.Time{}
	wait.InPlace = d.msg != nil && kind != delivery.Requeued && d.Subscription.inPlace.Load()
	d.fate = fate{kind, cause, &pendingCopy{record: record, wait: wait}}
	return nil
}

// PutOff sends the message away for a second, or for ten once that has happened five
// times in a row. It spends no retry.
func (d *Delivery) PutOff(cause error) error { return d.putOff(cause, d.Record) }

func (d *Delivery) putOff(cause error, record delivery.Record) error {
	wait := ShortWait()
	if record.PutOffs >= shortPutOffs {
		wait.Delay = span.LongPutOff
	}
	record.PutOffs++
	return d.Delay(delivery.PutOff, cause, wait, record)
}

// GiveUp decides to have keep store the message. If keep fails, the message waits in the
// broker and returns with its Record.Reason set, to be given up without another call.
func (d *Delivery) GiveUp(cause error, keep KeepFunc) error {
	if d.Returning() {
		return ErrInterrupted
	}
	record := d.Record
	if record.Reason == "" {
		record = WithFailure(record, cause)
	}
	if d.msg == nil { // no handler ran, so it is as suspect as before
		record.Suspicions = d.Record.Suspicions
	}
	d.fate = fate{delivery.Parked, cause, &pendingCopy{record: d.Subscription.parked(record, cause), keep: keep}}
	return nil
}

// Park gives the message up to its queue's dead-letter queue.
func (d *Delivery) Park(cause error) error {
	if d.Broker == nil {
		return d.PutOff(cause)
	}
	return d.GiveUp(cause, func(ctx context.Context, record delivery.Record) (delivery.Kind, error) {
		return delivery.Parked, d.Broker.Park(ctx, record)
	})
}

func (s *Subscription) parked(record delivery.Record, cause error) delivery.Record {
	if record.Reason = cause.Error(); record.Reason == "" {
		record.Reason = fmt.Sprintf("%T with no text", cause)
	}
	record.Parked, record.Due, record.Replayed = time.Now(), time.Time{}, time.Time{}
	record.Handler, record.Subscriber, record.Topic = s.Handler(), s.routerNames().subscriber, s.Topic
	return record
}

// carryOut stores any copy and reports the outcome. It returns nil if the original may be acked.
func (d *Delivery) carryOut(err error) error {
	report := d.report
	if d.fate.copy != nil {
		// A copy in a new queue may come back before that queue has aged, and must not overtake its own report.
		report = sync.OnceFunc(d.report)
		err = d.storeCopy(report)
	} else if d.Resolved() {
		err = nil
	}
	if err != nil {
		d.fate = fate{kind: delivery.Interrupted, err: err}
	}
	report()
	return err
}

// storeCopy keeps the delivery and tries again for as long as no copy can be stored.
func (d *Delivery) storeCopy(onConfirmed func()) (err error) {
	ctx, cause := d.settler.copyCtx(), d.fate.err
	if c := d.fate.copy; c.keep != nil {
		if d.fate.kind, err = c.keepSafely(ctx); err == nil {
			return nil
		}
		c.record.Parked = time.Time{}
		if err := d.putOff(fmt.Errorf("cannot park yet: %w; the message failed with: %w", err, cause), c.record); err != nil {
			return err
		}
	}
	c := d.fate.copy
	c.wait.OnConfirmed = onConfirmed
	for pause := minStorePause; ctx.Err() == nil; pause = min(2*pause, maxStorePause) {
		c.record.Due = time.Now().Add(c.wait.Delay + time.Millisecond - 1).Truncate(time.Millisecond)
		if err = d.Broker.Delay(ctx, c.wait, c.record); errors.Is(err, ErrTooLarge) {
			d.fate = fate{kind: delivery.Parked, err: errors.Join(cause, err)}
			err = d.Broker.Park(ctx, d.Subscription.parked(c.record, d.fate.err))
		}
		if err == nil {
			return nil
		}
		if d.Returning() {
			break
		}
		d.Subscription.Log().Error("cannot store a copy; keeping the delivery and trying again", "error", err)
		_ = Sleep(ctx, pause)
	}
	return ErrInterrupted
}

// keepSafely survives a panic in the user's store or publisher, with no router left to catch it.
func (c *pendingCopy) keepSafely(ctx context.Context) (kind delivery.Kind, err error) {
	err = Recover(func() error {
		kind, err = c.keep(ctx, c.record)
		return err
	})
	return kind, err
}

func (d *Delivery) report() {
	// With no middleware and no fate of ours, the message was none of our business.
	if d.Subscription.OnOutcome == nil || d.msg == nil && (!d.Resolved() || d.fate.kind == delivery.Interrupted) {
		return
	}
	outcome := delivery.Outcome{
		Kind: cmp.Or(d.fate.kind, delivery.Handled), Err: d.fate.err, Message: d.msg, Started: d.started, Duration: d.took,
		Retry: d.Record.Retries, Due: d.Record.Due, Replayed: !d.Record.Replayed.IsZero(), Batch: d.BatchSize, Throttled: d.throttled,
	}
	if d.fate.copy != nil {
		outcome.Delay = d.fate.copy.wait.Delay
	}
	if d.msg == nil {
		outcome.Message, outcome.Started = d.Received(), time.Now()
	}
	d.Subscription.Report(outcome)
}
