// Package retry sends a failed message to wait in the broker, and gets it back later.
//
// Handlers steer it with the errors they return: [Permanent], [After] and [Snooze].
// A panic counts as a failure.
//
// When the retries are spent it returns an error that matches [ErrExhausted], for the
// poison middleware. Without that, the router nacks the message, and the pond's subscriber
// brings it back every ten seconds until it succeeds.
package retry

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	minAfter  = 10 * time.Millisecond
	minSnooze = 100 * time.Millisecond // a snooze is free, so only this stops it from spinning
)

// New returns the retry middleware, or what is wrong with config.
func New(config Config) (message.HandlerMiddleware, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	config.Backoff = orDefault(config.Backoff)
	if config.Wait == InPlace {
		config.MaxAge = cmp.Or(config.MaxAge, maxAgeInPlace)
	}
	r := &retrier{Config: config, tiers: config.Tiers()}
	return scheduler.Middleware(r.handle, func(sub *scheduler.Subscription) {
		if config.Wait == InPlace {
			sub.WaitInPlace()
		} else if sub.OnTiers != nil {
			sub.OnTiers(r.tiers)
		}
	}), nil
}

// Count returns the retry number of the call that ctx belongs to: 0 on the first call.
// Immediate retries do not raise it.
func Count(ctx context.Context) int {
	if d := scheduler.From(ctx); d != nil {
		return d.Record.Retries
	}
	return 0
}

type retrier struct {
	Config
	tiers []time.Duration
}

func (r *retrier) handle(d *scheduler.Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	if r.Immediate <= 0 || d.Record.Retries > 0 {
		return d.Try(next, msg, r)
	}
	return d.Try(func(msg *message.Message) ([]*message.Message, error) { return r.repeatAtOnce(d, next, msg) }, msg, r)
}

func (r *retrier) repeatAtOnce(d *scheduler.Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	for left := r.Immediate; ; left-- {
		attempt := msg
		if left > 0 {
			attempt = msg.CopyWithContext()
			attempt.Payload = bytes.Clone(msg.Payload)
		}
		outputs, err := scheduler.Call(next, attempt)
		if err == nil || left == 0 || !r.worthRepeating(err) || d.Returning() || msg.Context().Err() != nil {
			return outputs, err
		}
	}
}

func (r *retrier) worthRepeating(err error) bool {
	if AsksToWait(err) || IsPermanent(err) {
		return false
	}
	backoff, ruled := r.backoffFor(err)
	_, hasRetries := backoff.Delay(1)
	return hasRetries || !ruled
}

func (r *retrier) backoffFor(err error) (backoff Backoff, ruled bool) {
	for _, rule := range r.Rules {
		if rule.When(err) {
			return rule.Backoff, true
		}
	}
	return r.Backoff, false
}

// Decide implements scheduler.Decider.
func (r *retrier) Decide(d *scheduler.Delivery, err error) error {
	switch {
	case err == nil:
		return nil
	case d.Returning() || errors.Is(err, scheduler.ErrInterrupted):
		return scheduler.ErrInterrupted
	case IsPermanent(err):
		return exhaustedError{err}
	}

	if snooze, ok := errors.AsType[snoozeError](err); ok {
		record := d.Record
		record.PutOffs, record.Suspicions = 0, 0
		if record.FirstFailed.IsZero() {
			record.FirstFailed = time.Now() // starts the clock of MaxAge
		}
		return r.delay(d, delivery.Snoozed, err, max(snooze.delay, minSnooze), record)
	}

	record := scheduler.WithFailure(d.Record, err)
	record.Retries++
	backoff, _ := r.backoffFor(err)
	delay, ok := backoff.Delay(record.Retries)
	if !ok {
		return giveUp(d, err)
	}
	if after, ok := errors.AsType[afterError](err); ok {
		delay = max(after.delay, minAfter)
	} else {
		delay += time.Duration(min(rand.Float64()*r.Jitter*float64(delay), float64(span.Max)))
	}
	return r.delay(d, delivery.Retried, err, delay, record)
}

func giveUp(d *scheduler.Delivery, err error) error {
	if d.FailedWithOthers {
		return d.PutOff(err)
	}
	return exhaustedError{err}
}

func (r *retrier) delay(d *scheduler.Delivery, kind delivery.Kind, err error, delay time.Duration, record delivery.Record) error {
	delay = min(delay, span.Max)
	if r.MaxAge > 0 && time.Since(record.FirstFailed) > r.MaxAge-delay {
		return giveUp(d, fmt.Errorf("%w (given up at the age limit of %s)", err, r.MaxAge))
	}
	return d.Delay(kind, err, scheduler.Wait{Delay: delay, Listed: slices.Contains(r.tiers, delay)}, record)
}
