package policies

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/cancellation"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	cancelTimeout     = 5 * time.Second
	cancelReadTimeout = 2 * time.Second
)

// ErrCannotCancel is millpond.ErrCannotCancel.
var ErrCannotCancel = errors.New("delayed messages cannot be cancelled")

// Cancel is Pond.Cancel in one vhost.
func (p *Set) Cancel(ctx context.Context, vhost, topic, id string) error {
	stores := p.CancelStores()
	switch {
	case len(stores) == 0:
		return fmt.Errorf("millpond: %w: no policy has a Dedup.Store or Dedup.Inbox that is a dedup.CancelStore; give Config.Default the handler's", ErrCannotCancel)
	case id == "":
		return fmt.Errorf("millpond: cancel a message of topic %q: the ID is empty; give the message's UUID", topic)
	}
	ctx, cancel := context.WithTimeout(ctx, cancelTimeout)
	defer cancel()
	key := cancellation.Key(vhost, topic, id)
	last, err := lastCancelled(ctx, stores, key)
	// Later than any message that followed the last one, even if that was by a faster clock.
	until := time.UnixMicro(max(time.Now().UnixMicro(), last[0]) + 1).Add(cancellation.Window)
	for _, store := range stores {
		if err == nil {
			err = store.Cancel(ctx, key, until)
		}
	}
	if err != nil {
		return fmt.Errorf("millpond: cancel message %.60q of topic %q: %w: %w", id, topic, dedup.ErrUnavailable, err)
	}
	return nil
}

// lastCancelled returns Unix microseconds for each key, or zero. With an error, it has what the other stores know.
func lastCancelled(ctx context.Context, stores []dedup.CancelStore, keys ...string) ([]int64, error) {
	last := make([]int64, len(keys))
	var errs []error
	for _, store := range stores {
		cancelled, err := store.Cancelled(ctx, keys)
		errs = append(errs, err)
		for i, key := range keys {
			if until, ok := cancelled[key]; ok {
				last[i] = max(last[i], until.Add(-cancellation.Window).UnixMicro())
			}
		}
	}
	return last, errors.Join(errs...)
}

// CancelStores returns each of the policies' stores once.
func (p *Set) CancelStores() (stores []dedup.CancelStore) {
	for _, policy := range append(slices.Collect(maps.Values(p.named)), p.byDefault) {
		store := cancelStoreOf(policy.Dedup)
		if store != nil && (!reflect.ValueOf(store).Comparable() || !slices.Contains(stores, store)) {
			stores = append(stores, store)
		}
	}
	return stores
}

func cancelStoreOf(config dedup.Config) dedup.CancelStore {
	store, _ := cmp.Or[any](config.Inbox, config.Store).(dedup.CancelStore)
	return store
}

// skipCancelled wraps a handler's dedup. A handler with no store reads the others' stores,
// but does not wait for them while they are down.
func (p *Set) skipCancelled(config dedup.Config, deduplicator message.HandlerMiddleware) message.HandlerMiddleware {
	stores, failOpen := p.CancelStores(), true
	if own := cancelStoreOf(config); own != nil {
		stores, failOpen = []dedup.CancelStore{own}, config.WhenDown == dedup.FailOpen && config.Inbox == nil
	}
	if len(stores) == 0 {
		return deduplicator
	}
	return func(next message.HandlerFunc) message.HandlerFunc {
		handle := deduplicator(next)
		return func(msg *message.Message) ([]*message.Message, error) {
			d := scheduler.Of(msg)
			stamp := cancellation.Parse(d.Record.Schedule)
			if stamp.Key == "" {
				return handle(msg)
			}
			ctx, cancel := context.WithTimeout(context.WithoutCancel(msg.Context()), cancelReadTimeout)
			last, err := lastCancelled(ctx, stores, stamp.Key)
			cancel()
			// Dedup still runs: it waits out an outage in place, and an inbox may have outputs to send.
			switch {
			case last[0] > stamp.Sent:
				return deduplicator(func(*message.Message) ([]*message.Message, error) {
					d.Resolve(delivery.Cancelled, nil)
					return nil, nil
				})(msg)
			case err != nil && !failOpen:
				return deduplicator(func(*message.Message) ([]*message.Message, error) {
					return nil, d.PutOff(fmt.Errorf("%w: %w", dedup.ErrUnavailable, err))
				})(msg)
			case err != nil:
				d.Subscription.Log().Warn("cannot tell whether a delayed message was cancelled; handling it", "error", err)
			}
			return handle(msg)
		}
	}
}
