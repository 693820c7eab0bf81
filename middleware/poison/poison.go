// Package poison decides what becomes of a message that is given up.
//
// Around the retry middleware it acts on the errors that match [retry.ErrExhausted], which
// are the only failures that retry lets out. Alone, it acts on the first failure.
package poison

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

const storeTimeout = 30 * time.Second

var errBounced = errors.New("it came straight back from being given up; check where the poison action sends it")

// Config says what to do with a message that is given up. Its zero value parks it.
type Config struct {
	// Action is what to do. Zero means [Park].
	Action Action
	// Publisher is where [Republish] publishes. In a pond, nil means the pond's own.
	Publisher message.Publisher `json:"-" yaml:"-"`
}

// Or returns c with each unset field taken from parent.
func (c Config) Or(parent Config) Config {
	if c.Action.verb == "" {
		c.Action = parent.Action
	}
	if c.Publisher == nil {
		c.Publisher = parent.Publisher
	}
	return c
}

// New returns the poison middleware, or what is wrong with config.
func New(config Config) (message.HandlerMiddleware, error) {
	switch action := config.Action; {
	case action.verb == republish && strings.TrimSpace(action.target) == "":
		return nil, errors.New(`Poison.Action is Republish(""); name a topic`)
	case action.verb == republish && config.Publisher == nil:
		return nil, errors.New("Poison.Publisher is nil; Republish needs one")
	case action.verb == parkIn && action.store == nil:
		return nil, errors.New("Poison.Action is ParkIn(nil); give it a store")
	}
	return scheduler.Middleware((&poisoner{config}).handle, nil), nil
}

type poisoner struct{ Config }

func (p *poisoner) handle(d *scheduler.Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	if reason := d.Record.Reason; reason != "" { // given up before, but not yet stored
		return nil, p.act(d, errors.New(reason))
	}
	if d.Bounced {
		return nil, d.PutOff(errBounced)
	}
	return d.Try(next, msg, p)
}

// Decide implements scheduler.Decider.
func (p *poisoner) Decide(d *scheduler.Delivery, err error) error {
	switch {
	case err == nil || errors.Is(err, scheduler.ErrNoBroker) || errors.Is(err, scheduler.ErrInterrupted):
		return err
	case retry.IsSnooze(err) && !errors.Is(err, retry.ErrExhausted):
		return d.PutOff(err) // no retry middleware took it, and it is no failure
	}
	return p.act(d, err)
}

func (c Config) act(d *scheduler.Delivery, cause error) error {
	if d.Returning() {
		return scheduler.ErrInterrupted
	}
	switch c.Action.verb {
	case discard:
		d.Resolve(delivery.Discarded, cause)
		return nil
	case requeue:
		return d.Delay(delivery.Requeued, cause, scheduler.ShortWait(), delivery.Record{Queue: d.Record.Queue, Schedule: d.Record.Schedule})
	case reject:
		return c.reject(d, cause)
	case republish:
		if c.Action.target == d.Subscription.Topic {
			break // the error topic's own reader would get it straight back
		}
		return d.GiveUp(cause, func(_ context.Context, record delivery.Record) (delivery.Kind, error) {
			return delivery.Parked, c.Publisher.Publish(c.Action.target, scheduler.WithRecord(d.Received(), record))
		})
	case parkIn:
		return d.GiveUp(cause, func(ctx context.Context, record delivery.Record) (delivery.Kind, error) {
			ctx, cancel := context.WithTimeout(ctx, storeTimeout)
			defer cancel()
			from := delivery.Subscription{Topic: d.Subscription.Topic, Queue: d.Subscription.Queue}
			return delivery.Parked, c.Action.store.Park(ctx, &delivery.Delivery{Subscription: from, Received: d.Received}, record)
		})
	}
	return d.Park(cause)
}

func (c Config) reject(d *scheduler.Delivery, cause error) error {
	if d.Broker == nil {
		return d.PutOff(cause)
	}
	return d.GiveUp(cause, func(ctx context.Context, record delivery.Record) (delivery.Kind, error) {
		err := d.Broker.Reject(ctx, c.Action.target, record)
		if errors.Is(err, scheduler.ErrUnroutable) || errors.Is(err, scheduler.ErrTooLarge) {
			return delivery.Parked, d.Broker.Park(ctx, record) // the broker's own reject would drop it
		}
		return delivery.Rejected, err
	})
}
