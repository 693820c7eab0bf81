package dedup

import (
	"context"
	"slices"
	"sync"
)

const maxBatch = 1024

// endedClaims sends one batch at a time, made of whatever ended during the last. So a lone
// claim never waits, and there is no timer, nor any goroutine when idle.
type endedClaims struct {
	send func([]*claim)

	mu      sync.Mutex
	queued  []*claim
	flushes []chan struct{}
	sending bool
}

// add keeps the claim's delivery from its ack or its copy until the store has answered.
func (e *endedClaims) add(c *claim) {
	c.delivery.BeginStep()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.queued = append(e.queued, c)
	if !e.sending {
		e.sending = true
		go e.run()
	}
}

// flush waits for the claims that have been added so far.
func (e *endedClaims) flush() {
	flushed := make(chan struct{})
	e.mu.Lock()
	if e.sending {
		e.flushes = append(e.flushes, flushed)
	} else {
		close(flushed)
	}
	e.mu.Unlock()
	<-flushed
}

func (e *endedClaims) run() {
	for {
		e.mu.Lock()
		claims, flushes := e.queued, e.flushes
		e.queued, e.flushes, e.sending = nil, nil, len(claims)+len(flushes) > 0
		e.mu.Unlock()
		if len(claims)+len(flushes) == 0 {
			return
		}
		for batch := range slices.Chunk(claims, maxBatch) {
			e.send(batch)
			go func() { // the outcome hook must not hold up the next batch
				for _, c := range batch {
					c.stopRenewing()
					c.delivery.EndStep()
				}
			}()
		}
		for _, flushed := range flushes {
			close(flushed)
		}
	}
}

func (dd *deduplicator) commit(claims []*claim) {
	const failed = "cannot commit a dedup key; a resend of its message would be handled again"
	if dd.batches != nil {
		callStore(failed, [][]*claim{claims}, func(ctx context.Context, claims []*claim) error {
			return dd.batches.CommitAll(ctx, keysOf(claims), dd.Window)
		})
		return
	}
	callStore(failed, slices.Collect(slices.Chunk(claims, 1)), func(ctx context.Context, one []*claim) error {
		return dd.Store.Commit(ctx, one[0].key, dd.Window)
	})
}

func (dd *deduplicator) release(claims []*claim) {
	var byOwner [][]*claim
	places := map[string]int{}
	for _, c := range claims {
		place, known := places[c.owner]
		if !known {
			place, places[c.owner], byOwner = len(byOwner), len(byOwner), append(byOwner, nil)
		}
		byOwner[place] = append(byOwner[place], c)
	}
	callStore("cannot release a dedup key; its message is put off until the lease ends", byOwner, func(ctx context.Context, claims []*claim) error {
		if len(claims) == 1 { // as always with a store that has no batches
			return dd.Store.Release(ctx, claims[0].key, claims[0].owner)
		}
		return dd.batches.ReleaseAll(ctx, keysOf(claims), claims[0].owner)
	})
}

// callStore makes a call for each group at the same time, and logs those that fail.
func callStore(failed string, groups [][]*claim, call func(context.Context, []*claim) error) {
	var others sync.WaitGroup
	defer others.Wait()
	for i, group := range groups {
		send := func() {
			ctx, cancel := storeContext(group[0].values, storeTimeout)
			defer cancel()
			if err := call(ctx, group); err != nil {
				group[0].delivery.Subscription.Log().Error(failed, "keys", len(group), "error", err)
			}
		}
		if i < len(groups)-1 {
			others.Go(send)
		} else {
			send()
		}
	}
}

// keysOf returns each key once. Two calls can have one key if the store was down.
func keysOf(claims []*claim) []string {
	keys := make([]string, len(claims))
	for i, c := range claims {
		keys[i] = c.key
	}
	slices.Sort(keys)
	return slices.Compact(keys)
}
