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

// wokenKeys are the blocked keys that a wake has met. The messages behind a key's first would
// go back to wait for its old due time if they came before it had run, so they follow later.
type wokenKeys struct {
	*Order
	firsts map[string]BlockedKey // those whose first was woken, as they were before
	moving map[string]bool       // those whose first was not waiting
	// following counts the messages that were left to follow.
	following int
	// unowned is set once the owner cannot be asked. All then go at once.
	unowned bool
}

// goingNow returns the indexes of the messages that need not follow a first.
func (k *wokenKeys) goingNow(ctx context.Context, messages []Message) (places []int) {
	keys := map[string]bool{}
	for _, m := range messages {
		if m.ticket != "" && !k.unowned {
			keys[m.OrderKey] = true
		}
	}
	found, err := k.lookUp(ctx, slices.Collect(maps.Keys(keys)))
	k.unowned = k.unowned || err != nil
	for i, m := range messages {
		key, isBlocked := found[m.OrderKey]
		switch {
		case !isBlocked || key.Parked:
		case m.ticket == key.First:
			k.firsts[key.Key] = key
		default:
			if k.following++; key.Due.IsZero() {
				k.moving[key.Key] = true
			}
			continue
		}
		places = append(places, i)
	}
	return places
}

func (k *wokenKeys) wakeFollowing(ctx context.Context) error {
	moving, err := k.awaitChange(ctx, k.firsts)
	if moving = slices.AppendSeq(moving, maps.Keys(k.moving)); len(moving) > 0 && err == nil {
		_, err = k.wakeSorted(ctx, moving, nil)
	}
	if err != nil {
		return fmt.Errorf("the messages behind their keys' first may wait until they are due: %w", err)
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
