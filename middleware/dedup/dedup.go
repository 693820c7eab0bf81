// Package dedup handles each message once, however often it is sent.
//
// It claims the message's [Key] in a [Store] before the handler runs. Once the handler has
// succeeded and its outputs are published it commits the key; otherwise it releases it.
// A message whose key is committed is acked without a call. One whose key is claimed
// elsewhere is put off, as is every message while the store is down, and that spends no retry.
//
// With a Store, a crash between the handler's work and the commit runs the handler again.
// An [Inbox] closes that gap for work in the same database.
//
// Without the retry and poison middlewares, a failure is the router's to nack. So is a
// message that is put off, after a short pause, on a Pub/Sub that cannot delay it.
package dedup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/millpond-go/millpond/middleware/delivery"
)

const storeTimeout = 5 * time.Second

// New returns the dedup middleware, or what is wrong with config.
// With no store and no inbox, it passes every message through.
func New(config Config) (message.HandlerMiddleware, error) {
	config = config.Or(defaults)
	if err := config.validate(); err != nil {
		return nil, err
	}
	c := &deduplicator{Config: config}
	// A claim or renewal must leave time to use it, or to try again.
	c.leaseCalls.timeout, c.lastCalls.timeout = min(storeTimeout, config.Lease/3), storeTimeout
	handle := c.withStore
	switch {
	case config.Inbox != nil:
		handle = c.withInbox
	case config.Store == nil || config.Store == None:
		return func(next message.HandlerFunc) message.HandlerFunc { return next }, nil
	}
	return func(next message.HandlerFunc) message.HandlerFunc {
		return delivery.Wrap(func(d *delivery.Delivery, msg *message.Message) ([]*message.Message, error) {
			key, err := config.Key.of(d, msg)
			if err != nil {
				return nil, err
			}
			if key != "" {
				d.Identify(key)
			}
			return handle(d, key, next, msg)
		})
	}, nil
}

type deduplicator struct {
	Config
	leaseCalls, lastCalls deadlines
}

func (c *deduplicator) withStore(d *delivery.Delivery, key string, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	if key == "" {
		return d.Call(next, msg)
	}
	l := newLease(msg.Context(), c, key, uuid.NewString())
	switch state, err := l.claim(); {
	case err != nil && c.WhenDown == FailOpen:
		d.Subscription.Log().Warn("the dedup store is down; handling the message unchecked", "error", err)
	case err != nil:
		return nil, d.PutOff(fmt.Errorf("%w: %w", ErrUnavailable, err))
	case state == Committed:
		d.Resolve(delivery.Duplicate, nil)
		return nil, nil
	case state != Claimed:
		return nil, d.PutOff(ErrInFlight)
	}

	ctx := l.start(msg.Context())
	outputs, err := call(ctx, d, next, msg)
	err = explain(ctx, err)
	return d.Then(outputs, err, func(err error) error {
		if err == nil && !d.Resolved() {
			if err := l.commit(); err != nil {
				d.Subscription.Log().Error("cannot commit a dedup key; a resend of this message would be handled again", "error", err)
			}
			return nil
		}
		if err := l.release(); err != nil {
			d.Subscription.Log().Warn("cannot release a dedup key; the message is put off until its lease ends", "error", err)
		}
		if errors.Is(err, ErrLeaseLost) {
			return d.PutOff(err)
		}
		return err
	})
}

// call runs the handler with ctx, which the middlewares further out do not see.
func call(ctx context.Context, d *delivery.Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	defer msg.SetContext(msg.Context())
	msg.SetContext(ctx)
	return d.Call(next, msg)
}

// explain adds to a handler's failure that we cancelled it, if we did.
func explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if cause := context.Cause(ctx); !errors.Is(err, cause) && (errors.Is(cause, ErrLeaseLost) || errors.Is(cause, ErrMaxHold)) {
		return fmt.Errorf("%w: %w", cause, err)
	}
	return err
}
