package delivery

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/span"
)

const (
	shortPutOffs  = 5
	minStorePause = 100 * time.Millisecond
	maxStorePause = 5 * time.Second
)

// Resolve decides that the message is done with and needs no copy.
func (d *Delivery) Resolve(kind Kind, cause error) {
	d.stopClock()
	d.fate = fate{kind: kind, err: cause}
}

// Delay resolves the message with a copy that returns later and carries record. While no
// copy can be stored it keeps the delivery and tries again. It fails only with
// [ErrInterrupted] or [ErrNoBroker], and the message is then still the broker's.
func (d *Delivery) Delay(kind Kind, cause error, wait Wait, record Record) error {
	d.stopClock()
	if d.Broker == nil {
		time.Sleep(minStorePause) // a nack follows, and may bring it straight back
		return errors.Join(cause, ErrNoBroker)
	}
	record.Replayed, record.bounced = time.Time{}, false
	for pause := minStorePause; !d.Returning(); pause = min(2*pause, maxStorePause) {
		record.Due = time.Now().Add(wait.Delay + time.Millisecond - 1).Truncate(time.Millisecond)
		stored := fate{kind: kind, err: cause, delay: wait.Delay}
		err := d.Broker.Delay(d.life, wait, record)
		if errors.Is(err, ErrTooLarge) {
			stored = fate{kind: Parked, err: errors.Join(cause, err)}
			err = d.Broker.Park(d.life, d.parked(record, stored.err))
		}
		if err == nil {
			d.fate = stored
			return nil
		}
		if d.life.Err() != nil {
			break
		}
		d.Subscription.Log().Error("cannot store a copy; keeping the delivery and trying again", "error", err)
		select {
		case <-time.After(pause):
		case <-d.life.Done():
			return ErrInterrupted
		}
	}
	return ErrInterrupted
}

// PutOff sends the message away for a second, or for ten once that has happened five
// times in a row. It spends no retry.
func (d *Delivery) PutOff(cause error) error {
	return d.putOff(cause, d.Record)
}

func (d *Delivery) putOff(cause error, record Record) error {
	wait := Wait{Delay: span.ShortPutOff, Listed: true}
	if record.PutOffs >= shortPutOffs {
		wait.Delay = span.LongPutOff
	}
	record.PutOffs++
	return d.Delay(PutOff, cause, wait, record)
}

// GiveUp resolves the message by having keep store it. If keep fails, the message waits
// in the broker and returns with its Record.Reason set, to be given up without another call.
func (d *Delivery) GiveUp(cause error, keep func(context.Context, Record) (Kind, error)) error {
	d.stopClock()
	if d.Returning() {
		return ErrInterrupted
	}
	record := d.Record
	if record.Reason == "" {
		record = record.Failed(cause)
	}
	if d.msg == nil { // no handler ran, so it is as suspect as before
		record.Suspicions = d.Record.Suspicions
	}
	record = d.parked(record, cause)
	kind, err := keep(d.life, record)
	if err == nil {
		d.fate = fate{kind: kind, err: cause}
		return nil
	}
	record.Parked = time.Time{}
	return d.putOff(fmt.Errorf("cannot park yet: %w; the message failed with: %w", err, cause), record)
}

// Park gives the message up to its queue's dead-letter queue.
func (d *Delivery) Park(cause error) error {
	if d.Broker == nil {
		return d.PutOff(cause)
	}
	return d.GiveUp(cause, func(ctx context.Context, record Record) (Kind, error) {
		return Parked, d.Broker.Park(ctx, record)
	})
}

func (d *Delivery) parked(record Record, cause error) Record {
	if record.Reason = cause.Error(); record.Reason == "" {
		record.Reason = fmt.Sprintf("%T with no text", cause)
	}
	record.Parked, record.Due, record.Replayed = time.Now(), time.Time{}, time.Time{}
	record.Handler, record.Topic = d.Subscription.Handler(), d.Subscription.Topic
	if d.msg != nil {
		record.Subscriber = message.SubscriberNameFromCtx(d.msg.Context())
	}
	return record
}

// stopClock keeps the time spent on copies out of the handler's.
func (d *Delivery) stopClock() {
	if d.took == 0 && !d.started.IsZero() {
		d.took = time.Since(d.started)
	}
}
