package deadletter

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	// A message that was sent to its queue is given this long to get its turn.
	turnWait  = 5 * time.Second
	ownerPoll = 100 * time.Millisecond
)

// wokenFirsts are the keys whose first message is woken. Their later messages wait for the
// time at which it was due, and go back to that wait if they come before it has run.
type wokenFirsts struct {
	*Order
	keys map[string]BlockedKey
	// unowned is set once the owner cannot be asked. The later messages then come when they are due.
	unowned bool
}

// note must come before the messages are sent.
func (f *wokenFirsts) note(ctx context.Context, messages []Message) {
	tickets := map[string][]string{}
	for _, m := range messages {
		if m.ticket != "" {
			tickets[m.OrderKey] = append(tickets[m.OrderKey], m.ticket)
		}
	}
	if f.unowned {
		return
	}
	found, err := f.lookUp(ctx, slices.Collect(maps.Keys(tickets)))
	f.unowned = err != nil
	for key, blocked := range found {
		if !blocked.Due.IsZero() && slices.Contains(tickets[key], blocked.First) {
			f.keys[key] = blocked
		}
	}
}

func (f *wokenFirsts) wakeRest(ctx context.Context) error {
	moving, err := f.awaitChange(ctx, f.keys)
	if len(moving) > 0 {
		_, err = f.client.Waiting(f.queue).wake(ctx, anyOfKeys(moving), WaitingOptions{}, nil)
	}
	if err != nil {
		return fmt.Errorf("the messages behind those that were woken may wait until they are due: %w", err)
	}
	return nil
}

// awaitChange waits for the first messages of some keys to have their turns, or for turnWait.
// It returns the keys that are still blocked and whose first is not waiting anew, or parked.
func (o *Order) awaitChange(ctx context.Context, before map[string]BlockedKey) (moving []string, err error) {
	pending := maps.Clone(before)
	for deadline := time.Now().Add(turnWait); len(pending) > 0 && time.Now().Before(deadline); {
		select {
		case <-time.After(ownerPoll):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		found, err := o.lookUp(ctx, slices.Collect(maps.Keys(pending)))
		if err != nil {
			return nil, err
		}
		for key, was := range pending {
			now, isBlocked := found[key]
			if now.First == was.First && now.Parked == was.Parked && (now.Due.IsZero() || now.Due.Equal(was.Due)) {
				continue
			}
			if delete(pending, key); isBlocked && !now.Parked && now.Due.IsZero() {
				moving = append(moving, key)
			}
		}
	}
	return slices.AppendSeq(moving, maps.Keys(pending)), nil
}

func anyOfKeys(keys []string) Filter {
	slices.Sort(keys)
	return Filter{where: func(m *Message) bool {
		_, found := slices.BinarySearch(keys, m.OrderKey)
		return found
	}}
}
