package dedup

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// BatchInbox is an Inbox that can give a batch handler one transaction. With any other, a batch has one message.
type BatchInbox interface {
	Inbox
	// OnceAll is Once for distinct keys, of which there may be none, and a handler with no outputs.
	// It tells handle which keys are committed already, and commits the others if handle succeeds.
	OnceAll(ctx context.Context, keys []string, window time.Duration, handle func(ctx context.Context, committed []bool) error) error
}

// inOneTransaction is a scheduler.BatchStep. If any message fails, all the call's work is rolled
// back, since it may include a part of that message's.
func (dd *deduplicator) inOneTransaction(next scheduler.BatchCall) scheduler.BatchCall {
	return func(ctx context.Context, members []*scheduler.Member) error {
		var keys []string
		places := make(map[string]int, len(members))
		for _, m := range members {
			if _, repeated := places[m.InboxKey]; repeated {
				m.SetResult(m.PutOff(ErrInFlight))
			} else if m.InboxKey != "" {
				places[m.InboxKey], keys = len(keys), append(keys, m.InboxKey)
			}
		}
		var fresh []*scheduler.Member
		sub, called := members[0].Subscription, false
		err := dd.Inbox.(BatchInbox).OnceAll(ctx, keys, dd.Window, func(ctx context.Context, committed []bool) error {
			called = true
			sub.StoreUp()
			for _, m := range members {
				switch {
				case m.HasResult:
				case m.InboxKey != "" && committed[places[m.InboxKey]]:
					m.Resolve(delivery.Duplicate, nil)
					m.SetResult(nil)
				default:
					fresh = append(fresh, m)
				}
			}
			if len(fresh) == 0 {
				return nil
			}
			ctx, cancel := context.WithTimeoutCause(ctx, dd.MaxHold, ErrMaxHold)
			defer cancel()
			return explain(ctx, next(ctx, fresh))
		})
		if errors.Is(err, ErrUnavailable) || errors.Is(err, ErrInFlight) {
			for _, m := range fresh {
				m.HasResult, m.InDoubt = false, false // its statements failed with the transaction
			}
			for _, m := range members {
				if !m.HasResult {
					m.SetResult(waitForInbox(m.Delivery, err, called))
				}
			}
			return nil
		}
		// One statement that fails makes all later ones fail too.
		if refused := slices.DeleteFunc(fresh, func(m *scheduler.Member) bool { return !isDatabaseError(m.Err) }); len(refused) > 1 {
			for _, m := range refused {
				m.InDoubt = true
			}
		}
		if errors.Is(err, scheduler.ErrSomeFailed) {
			return scheduler.ErrUndone
		}
		return err
	}
}

func isDatabaseError(err error) bool {
	var server interface{ SQLState() string }
	return errors.As(err, &server)
}
