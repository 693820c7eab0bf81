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

	"github.com/millpond-go/millpond/internal/span"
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
	return func(next message.HandlerFunc) message.HandlerFunc {
		return delivery.Wrap(func(d *delivery.Delivery, msg *message.Message) ([]*message.Message, error) {
			if reason := d.Record.Reason; reason != "" { // given up before, but not yet stored
				return nil, config.act(d, errors.New(reason))
			}
			if d.Record.Bounced() {
				return nil, d.PutOff(errBounced)
			}
			outputs, err := d.Call(next, msg)
			return d.Then(outputs, err, func(err error) error {
				switch {
				case err == nil || errors.Is(err, delivery.ErrNoBroker) || errors.Is(err, delivery.ErrInterrupted):
					return err
				case retry.IsSnooze(err) && !errors.Is(err, retry.ErrExhausted):
					return d.PutOff(err) // no retry middleware took it, and it is no failure
				}
				return config.act(d, err)
			})
		})
	}, nil
}

func (c Config) act(d *delivery.Delivery, cause error) error {
	if d.Returning() {
		return delivery.ErrInterrupted
	}
	switch c.Action.verb {
	case discard:
		d.Resolve(delivery.Discarded, cause)
		return nil
	case requeue:
		wait := delivery.Wait{Delay: span.ShortPutOff, Listed: true}
		return d.Delay(delivery.Requeued, cause, wait, delivery.Record{Queue: d.Record.Queue})
	case reject:
		return c.reject(d, cause)
	case republish:
		if c.Action.target == d.Subscription.Topic {
			break // the error topic's own reader would get it straight back
		}
		return d.GiveUp(cause, func(_ context.Context, record delivery.Record) (delivery.Kind, error) {
			return delivery.Parked, c.Publisher.Publish(c.Action.target, delivery.WithRecord(d.Received(), record))
		})
	case parkIn:
		return d.GiveUp(cause, func(ctx context.Context, record delivery.Record) (delivery.Kind, error) {
			ctx, cancel := context.WithTimeout(ctx, storeTimeout)
			defer cancel()
			return delivery.Parked, c.Action.store.Park(ctx, d, record)
		})
	}
	return d.Park(cause)
}

func (c Config) reject(d *delivery.Delivery, cause error) error {
	if d.Broker == nil {
		return d.PutOff(cause)
	}
	return d.GiveUp(cause, func(ctx context.Context, record delivery.Record) (delivery.Kind, error) {
		err := d.Broker.Reject(ctx, c.Action.target, record)
		if errors.Is(err, delivery.ErrUnroutable) || errors.Is(err, delivery.ErrTooLarge) {
			return delivery.Parked, d.Broker.Park(ctx, record) // the broker's own reject would drop it
		}
		return delivery.Rejected, err
	})
}
