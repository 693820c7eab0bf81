package deadletter

import (
	"context"
	"errors"
	"fmt"

	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/topology"
)

// ErrKeyMoved means that a key's first message is no longer the one that was to be skipped.
var ErrKeyMoved = errors.New("has moved on since it was looked at")

// SkipOptions adjusts [Order.Skip].
type SkipOptions struct {
	KeyOptions
	// Missing skips, in place of the first message, all those before the earliest that is parked or
	// waiting. It is for messages that were deleted by other means. One that does return has lost its place.
	Missing bool
}

// Skip lets a key go on without its first message, which stays parked, or is parked if it waits.
// A later replay of that message puts it behind the key's others. Skip then does as [Order.Replay]
// does, and returns that progress.
//
// key comes from [Order.Get] or [Order.List]. If its first is another by now, the error
// matches [ErrKeyMoved], so that to repeat a skip never passes a second message.
func (o *Order) Skip(ctx context.Context, key BlockedKey, options SkipOptions) (Progress, error) {
	if err := checkRate(options.Rate); err != nil {
		return Progress{}, err
	}
	now, err := o.Get(ctx, key.Key)
	switch {
	case err != nil:
	case now.First != key.First:
		err = fmt.Errorf("key %q of queue %q %w, so nothing was skipped", now.Key, o.queue, ErrKeyMoved)
	case options.Missing:
		err = o.skipMissing(ctx, now)
	default:
		err = o.skipFirst(ctx, now)
	}
	if err != nil {
		return Progress{}, err
	}
	progress, err := o.Replay(ctx, now.Key, options.KeyOptions)
	if err != nil && !errors.Is(err, ErrNotBlocked) {
		return progress, fmt.Errorf("the skip is done, but not all of the rest were sent on, so replay the key: %w", err)
	}
	return progress, nil
}

// skipFirst parks before it gives up, as a waiting message with no place would run behind the others.
func (o *Order) skipFirst(ctx context.Context, key BlockedKey) error {
	if err := o.findFirst(ctx, key, WaitingOptions{}); err != nil {
		return err
	}
	return o.giveUpNow(ctx, key.Key, []string{key.First})
}

func (o *Order) skipMissing(ctx context.Context, key BlockedKey) error {
	first := ticket.Parse(key.First)
	present := map[uint64]bool{}
	note := Filter{where: func(m *Message) bool {
		if key.holds(m) {
			present[ticket.Parse(m.ticket).Number] = true
		}
		return false
	}}
	if _, err := o.client.Waiting(o.queue).Count(ctx, note); err != nil {
		return err
	}
	if _, err := o.client.Source(o.queue).Count(ctx, note); err != nil && !errors.Is(err, topology.ErrMissing) {
		return err
	}
	if present[first.Number] {
		return fmt.Errorf("the first message of key %q is not missing, so nothing was skipped", key.Key)
	}
	// A round covers one series. Messages that come meanwhile are beyond the count.
	for left := key.Behind + 1; left > 0 && !present[first.Number]; first = ticket.Parse(key.First) {
		var tickets []string
		for t := first; len(tickets) < min(left, maxPage) && !present[t.Number]; t.Number++ {
			tickets = append(tickets, t.String())
		}
		if err := o.giveUpNow(ctx, key.Key, tickets); err != nil {
			return err
		}
		next, err := o.Get(ctx, key.Key)
		if errors.Is(err, ErrNotBlocked) {
			return nil
		} else if err != nil {
			return err
		}
		left, key = left-int(min(ticket.Parse(next.First).Number-first.Number, uint64(len(tickets)))), next
	}
	return nil
}

// giveUpNow returns once the owner has stored the change.
func (o *Order) giveUpNow(ctx context.Context, key string, tickets []string) error {
	if _, err := o.ask(ctx, ticket.Command{GiveUp: map[string][]string{key: tickets}}); err != nil {
		return fmt.Errorf("the skip may yet take effect, so look at the key before you try again: %w", err)
	}
	return nil
}
