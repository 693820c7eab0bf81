// Package dedup handles each message once, however often it is sent.
//
// It claims the message's [Key] in a [Store] before the handler runs. Once the handler has
// succeeded and its outputs are published it commits the key; otherwise it releases it.
// A message whose key is committed is acked without a call. One whose key is claimed
// elsewhere is put off, and while the store is down messages wait where they are. Neither spends a retry.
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
	"hash/maphash"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/messagekey"
	"github.com/millpond-go/millpond/internal/scheduler"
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
	if config.Inbox == nil && (config.Store == nil || config.Store == None) {
		return func(next message.HandlerFunc) message.HandlerFunc { return next }, nil
	}
	dd := &deduplicator{Config: config}
	dd.commits.send, dd.releases.send = dd.commit, dd.release
	dd.batches, _ = config.Store.(BatchStore)
	return scheduler.Middleware(dd.handle, func(sub *scheduler.Subscription) {
		if dd.batches != nil {
			sub.SetPreparer(dd)
		}
	}), nil
}

type deduplicator struct {
	Config
	batches           BatchStore // nil if the store takes one key at a time
	commits, releases endedClaims
}

func (dd *deduplicator) handle(d *scheduler.Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	key, err := dd.keyOf(d, msg)
	if err != nil {
		return nil, err
	}
	if key != "" {
		d.Identify(key)
	}
	switch {
	case dd.Inbox != nil:
		return dd.withInbox(d, key, next, msg)
	case key == "":
		d.Subscription.StoreUp() // the next message with a key finds out
		return scheduler.Call(next, msg)
	}

	c := dd.takePrepared(d, key)
	c.delivery, c.values = d, msg.Context()
	asks := !c.isFresh()
	if asks {
		err = c.take()
	}
	if err != nil && dd.WhenDown == FailOpen {
		d.Subscription.Log().Warn("the dedup store is down; handling the message unchecked", "error", err)
		return d.Try(next, msg, c)
	}
	if err != nil && !c.storeTakesOtherKeys(err) {
		if d.Prepared == nil {
			d.Prepared = c // the claim may have landed, so the next try must be the same owner's
		}
		return nil, d.AwaitStore(err)
	}
	if asks { // an answer from before an outage does not end it
		d.Subscription.StoreUp()
	}
	if err != nil && c.take() != nil { // a fault with one key must not stop its queue
		return nil, d.PutOff(err)
	}

	switch c.state {
	case Claimed:
		c.keepAlive()
		return d.Try(next, msg, c)
	case Committed:
		d.Resolve(delivery.Duplicate, nil)
		return nil, nil
	}
	return nil, d.PutOff(ErrInFlight)
}

// keyOf spares a message that no outer middleware has changed a second digest.
func (dd *deduplicator) keyOf(d *scheduler.Delivery, msg *message.Message) (string, error) {
	if c, ok := d.Prepared.(*claim); ok && c.deduplicator == dd && dd.Key.spec.Kind != messagekey.KindFunc && c.checksum == checksum(msg) {
		return c.key, nil
	}
	return dd.Key.of(d, msg)
}

var checksumSeed = maphash.MakeSeed()

func checksum(msg *message.Message) uint64 {
	sum := maphash.Bytes(checksumSeed, msg.Payload) + 3*maphash.String(checksumSeed, msg.UUID)
	for name, value := range msg.Metadata {
		sum += maphash.Comparable(checksumSeed, [...]string{name, value})
	}
	return sum
}

// takePrepared returns the claim that was made ahead, unless an outer middleware has changed
// what the key is made of. The scheduler releases one that is left.
func (dd *deduplicator) takePrepared(d *scheduler.Delivery, key string) *claim {
	if c, ok := d.Prepared.(*claim); ok && c.deduplicator == dd && c.key == key {
		d.Prepared = nil
		return c
	}
	return &claim{deduplicator: dd, key: key, owner: uuid.New().String()}
}

// storeContext has the handler's values, and outlasts its cancellation.
func storeContext(values context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(values), timeout)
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
