package dedup

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Inbox commits a key in the same transaction as the handler's writes. See pgstore.NewInbox.
type Inbox interface {
	// Once calls handle with a context that carries a transaction. If handle succeeds, its
	// writes, its outputs and the key commit together, and Once returns the outputs.
	//
	// If the key is committed already, Once makes no call and returns the outputs that are
	// not yet published. An empty key is never recorded. The error matches [ErrInFlight] if
	// another transaction holds the key, and [ErrUnavailable] if the database is to blame.
	Once(ctx context.Context, key string, window time.Duration, handle func(context.Context) ([]*message.Message, error)) ([]*message.Message, error)
	// Published forgets the outputs of a key. Until then the key does not expire.
	Published(ctx context.Context, key string) error
}

// errResolved rolls back a failure that a middleware further in has dealt with.
var errResolved = errors.New("resolved without success")

func (dd *deduplicator) withInbox(d *scheduler.Delivery, key string, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	if _, takesBatches := dd.Inbox.(BatchInbox); !takesBatches {
		d.RunsAlone = true
	} else if d.Batched() {
		d.InboxKey = key
		defer d.AddBatchStep(dd.inOneTransaction)()
		return scheduler.Call(next, msg)
	}
	values := msg.Context()
	called := false
	outputs, err := dd.Inbox.Once(values, key, dd.Window, func(ctx context.Context) ([]*message.Message, error) {
		called = true
		d.Subscription.StoreUp()
		ctx, cancel := context.WithTimeoutCause(ctx, dd.MaxHold, ErrMaxHold)
		defer cancel()
		defer msg.SetContext(values) // the middlewares further out do not see the transaction
		msg.SetContext(ctx)
		outputs, err := scheduler.Call(next, msg)
		if err == nil && d.Resolved() {
			return nil, errResolved
		}
		return outputs, explain(ctx, err)
	})
	if !d.Resolved() && (errors.Is(err, ErrUnavailable) || errors.Is(err, ErrInFlight)) {
		return nil, waitForInbox(d, err, called)
	}
	d.Subscription.StoreUp()
	switch {
	case d.Resolved():
		return nil, nil
	case err != nil:
		return nil, err
	case len(outputs) == 0 && !called:
		d.Resolve(delivery.Duplicate, nil)
		return nil, nil
	case len(outputs) == 0 || key == "":
		return outputs, nil
	}
	return d.Try(func(*message.Message) ([]*message.Message, error) { return outputs, nil }, msg, &unsentOutputs{dd.Inbox, key, values})
}

// waitForInbox is for a message whose transaction failed through no fault of its own.
func waitForInbox(d *scheduler.Delivery, err error, called bool) error {
	if errors.Is(err, ErrUnavailable) && !called {
		return d.AwaitStore(err)
	}
	d.Subscription.StoreUp()
	return d.PutOff(err)
}

// unsentOutputs are kept in the inbox until the router has published them.
type unsentOutputs struct {
	inbox  Inbox
	key    string
	values context.Context
}

// Decide implements scheduler.Decider.
func (u *unsentOutputs) Decide(d *scheduler.Delivery, err error) error {
	if err != nil || d.Resolved() {
		return err
	}
	d.BeginStep()
	go func() {
		defer d.EndStep()
		ctx, cancel := storeContext(u.values, storeTimeout)
		defer cancel()
		if err := u.inbox.Published(ctx, u.key); err != nil {
			d.Subscription.Log().Error("cannot clear published outputs from the inbox; a resend would publish them again", "error", err)
		}
	}()
	return nil
}
