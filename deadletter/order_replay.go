package deadletter

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/millpond-go/millpond/topology"
)

// ErrFirstMissing means that a key's first message is neither among the dead letters nor waiting.
var ErrFirstMissing = errors.New("its first message was not found")

// KeyOptions adjusts [Order.Replay] and [Order.Skip].
type KeyOptions struct {
	// Rate is the most parked messages to send in a second. Zero means no limit.
	Rate float64
	// OnProgress, if set, is called after each page.
	OnProgress func(Progress)
}

// Replay has a blocked key try again now. It replays the key's parked messages and wakes its
// waiting ones, and they run in their order. One that was skipped stays parked.
func (o *Order) Replay(ctx context.Context, key string, options KeyOptions) (Progress, error) {
	blocked, err := o.Get(ctx, key)
	if err != nil {
		return Progress{}, err
	}
	r := keyReplay{Order: o, key: blocked, options: options, replayed: map[string]bool{}}
	err = r.run(ctx)
	return r.progress, err
}

// keyReplay is several scans that report as one.
type keyReplay struct {
	*Order
	key      BlockedKey
	options  KeyOptions
	replayed map[string]bool // by ticket
	progress Progress
}

func (r *keyReplay) run(ctx context.Context) error {
	if r.key.Parked { // the rest would only be parked behind it again
		if err := r.findFirst(ctx, r.key, WaitingOptions{DryRun: true}); err != nil {
			return err
		}
	}
	if err := r.replayParked(ctx); err != nil {
		return err
	}
	if r.key.Parked { // new messages are parked behind until the owner sees the replay
		if _, err := r.awaitChange(ctx, map[string]BlockedKey{r.key.Key: r.key}); err != nil {
			return err
		}
		if now, err := r.Get(ctx, r.key.Key); err == nil && now.Parked { // it has failed straight back
			return nil
		}
		if err := r.replayParked(ctx); err != nil {
			return err
		}
	}
	if len(r.replayed) > r.key.Behind {
		return nil
	}
	return r.wakeWaiting(ctx)
}

func (r *keyReplay) replayParked(ctx context.Context) error {
	earlier := maps.Clone(r.replayed) // which may have failed straight back
	filter := Filter{where: func(m *Message) bool {
		isNew := r.key.holds(m) && !earlier[m.ticket]
		if isNew {
			r.replayed[m.ticket] = true
		}
		return isNew
	}}
	return r.count(func(onProgress func(Progress)) (Progress, error) {
		progress, err := r.client.Source(r.queue).Replay(ctx, filter, ReplayOptions{Rate: r.options.Rate, OnProgress: onProgress})
		if errors.Is(err, topology.ErrMissing) && progress.Read == 0 { // a policy that parks elsewhere needs no DLQ
			err = nil
		}
		return progress, err
	})
}

// wakeWaiting wakes a first that waits before the rest, which would otherwise go back to wait for it.
func (r *keyReplay) wakeWaiting(ctx context.Context) error {
	waiting, keys := r.outsideBacklogs(), []string{r.key.Key}
	if !r.key.Due.IsZero() {
		err := r.count(func(onProgress func(Progress)) (Progress, error) {
			all := func(_ context.Context, matches []Message) []int { return indexes(matches) }
			return waiting.wake(ctx, r.key.firstOnly(), WaitingOptions{OnProgress: onProgress}, all)
		})
		if err == nil {
			keys, err = r.awaitChange(ctx, map[string]BlockedKey{r.key.Key: r.key})
		}
		if err != nil || len(keys) == 0 {
			return err
		}
	}
	err := r.count(func(onProgress func(Progress)) (Progress, error) { return r.wakeSorted(ctx, keys, onProgress) })
	if err == nil { // the owner releases the rest
		r.progress.Done = max(r.progress.Done, 1+r.key.Behind)
	}
	return err
}

// count adds a scan's progress to that of those before it.
func (r *keyReplay) count(scan func(onProgress func(Progress)) (Progress, error)) error {
	before := r.progress
	add := func(p Progress) {
		r.progress = Progress{before.Total + p.Total, before.Read + p.Read, before.Matched + p.Matched, before.Done + p.Done}
		if r.options.OnProgress != nil {
			r.options.OnProgress(r.progress)
		}
	}
	progress, err := scan(add)
	add(progress)
	return err
}

// findFirst fails unless the key's first message is parked or waiting. One that waits is parked with these options.
func (o *Order) findFirst(ctx context.Context, key BlockedKey, parking WaitingOptions) error {
	n, err := o.client.Source(o.queue).Count(ctx, key.firstOnly())
	if n > 0 || err != nil && !errors.Is(err, topology.ErrMissing) {
		return err
	}
	if waiting, err := o.outsideBacklogs().park(ctx, key.firstOnly(), parking); waiting.Matched > 0 || err != nil {
		return err
	}
	where := "It may be running, in the work queue or about to return, so try again"
	if key.Parked {
		where = "If it is parked in a table, name that (Config.Store, --table)"
	}
	return fmt.Errorf("key %q of queue %q is still blocked, and %w. %s. If it is gone for good, skip what is missing (SkipOptions.Missing, millpond order skip --missing)",
		key.Key, o.queue, ErrFirstMissing, where)
}
