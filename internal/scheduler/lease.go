package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"
)

const (
	leaseTTL = 3 * time.Second
	// The rest of the TTL is the time that a cancelled call has to stop.
	leaseValidFor    = 2500 * time.Millisecond
	renewEvery       = 500 * time.Millisecond
	leaseCallTimeout = 2 * time.Second
	maxSavedAtOnce   = 1000
)

var (
	errLeaseEnded = errors.New("this instance cannot be sure that it still owns the queue")
	errLeaseTaken = errors.New("another instance has taken the queue over")
)

// lease is an instance's time as a queue's owner. It outlives a channel for as long as that
// channel's calls run, so that no other instance starts their keys.
type lease struct {
	scheduler *scheduler
	order     *Order // nil while the handler is unknown
	stores    []OrderStore
	owner     string
	until     atomic.Pointer[time.Time]
	wake      chan struct{}
	ended     chan struct{}
	saving    saving

	// The scheduler's lock guards the rest.
	sequencer *sequencer
	wanted    bool
}

func (l *lease) valid() bool { return time.Now().Before(*l.until.Load()) }

// takeLease returns nil if another has it or the store fails. A lease is wanted for as long as
// the session lasts whose ctx this is.
func (s *scheduler) takeLease(ctx context.Context, order *Order) *lease {
	s.mu.Lock()
	last := s.lease
	continues := last != nil && last.order == order && last.valid() && ctx.Err() == nil
	if last != nil {
		last.wanted = continues
	}
	s.mu.Unlock()
	if continues {
		return last
	}
	if last != nil {
		wake(last.wake)
	}
	select {
	case <-s.leaseEnded:
	case <-ctx.Done():
		return nil
	}

	// With a name for each lease, a call whose answer was lost cannot hide that another owner came between.
	l := &lease{scheduler: s, order: order, stores: s.sub.Orders.Stores, owner: fmt.Sprint(s.id, ".", s.leases), wake: make(chan struct{}, 1), ended: make(chan struct{})}
	if order != nil {
		l.stores, l.owner = []OrderStore{order.Store}, l.owner+":"+order.Handler
	}
	previous, held, err := l.renew(leaseTTL)
	if !held || err != nil {
		return nil
	}
	s.update(func() {
		if order != nil && previous != s.lastOwner { // what this process remembers may have been overtaken
			s.sequencer = nil
		}
		s.lease, s.leaseEnded, s.lastOwner, l.wanted = l, l.ended, l.owner, ctx.Err() == nil
		s.leases++
	})
	go l.keep()
	return l
}

// awaitLease follows the end of the last session, so that the next owner need not wait for a TTL.
func (s *scheduler) awaitLease() {
	s.mu.Lock()
	if s.lease != nil {
		s.lease.wanted = false
		wake(s.lease.wake)
	}
	ended := s.leaseEnded
	s.mu.Unlock()
	<-ended
}

func (l *lease) renew(ttl time.Duration) (previous string, held bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), leaseCallTimeout)
	defer cancel()
	until := time.Now().Add(min(ttl, leaseValidFor))
	for _, store := range l.stores {
		if previous, held, err = store.Lease(ctx, l.scheduler.sub.Scope(), l.owner, ttl); !held || err != nil {
			break
		}
	}
	if held && err == nil {
		l.until.Store(&until)
		time.AfterFunc(time.Until(until), func() { l.scheduler.update(l.scheduler.cancelUnleased) })
	}
	if l.order != nil && ttl > 0 {
		l.scheduler.noteStore(cmp.Or(err, l.saving.err))
	}
	return previous, held, err
}

// keep renews the lease and saves the books, in turn, until the lease is not needed or is lost.
func (l *lease) keep() {
	s := l.scheduler
	defer close(l.ended)
	tick := time.NewTicker(renewEvery)
	defer tick.Stop()
	for held := true; held; {
		select {
		case <-l.wake:
			held = l.saving.err != nil || l.save()
		case <-tick.C:
			held = l.renewAndReview() && l.save()
		}
		if held && l.release() {
			return
		}
	}
	l.until.Store(new(time.Time))
	s.update(func() {
		if l.order != nil && s.session != nil {
			s.rememberUnacked(s.session, errLeaseTaken)
			s.endSession(s.session, errLeaseTaken)
		}
		s.lease, s.sequencer, s.lastOwner = nil, nil, ""
		s.cancelUnleased()
	})
}

// renewAndReview reports false if the lease is another's, or has been since the last renewal.
func (l *lease) renewAndReview() bool {
	s := l.scheduler
	previous, held, err := l.renew(leaseTTL)
	if err == nil && (!held || previous != l.owner && previous != "") {
		return false
	}
	s.update(func() {
		q := l.sequencer
		if q == nil {
			return
		}
		if err == nil && previous == "" { // the store has lost its data
			q.setWindow(q.window)
			for _, k := range q.keys {
				k.changed()
			}
		}
		q.sendOverdueAway()
		q.forgetClosed()
		q.reviewBacklogs()
	})
	return true
}

// cancelUnleased stops the calls whose messages the broker may have given to another. It needs s.mu.
func (s *scheduler) cancelUnleased() {
	for h := range s.started {
		if k := h.place.key; h.session != s.session && k != nil && h.inSlot && !k.sequencer.lease.Load().valid() {
			go h.Cancel(errLeaseEnded) // a delivery's lock comes before the scheduler's
		}
	}
}

// saving is records that have been taken from the sequencer, and are not all in the store yet.
type saving struct {
	records map[string][]byte
	done    chan struct{}
	err     error
}

// save reports false if the lease is another's.
func (l *lease) save() bool {
	s, pending := l.scheduler, &l.saving
	if pending.records == nil {
		s.mu.Lock()
		if l.sequencer != nil {
			pending.records, pending.done = l.sequencer.takeUnsaved()
		}
		s.mu.Unlock()
	}
	if pending.records == nil {
		return true
	}
	part := map[string][]byte{}
	for key, record := range pending.records {
		if part[key] = record; len(part) == maxSavedAtOnce {
			break
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), leaseCallTimeout)
	defer cancel()
	saved, err := l.order.Store.Save(ctx, s.sub.Scope(), l.owner, part)
	if pending.err = err; !saved || err != nil {
		s.noteStore(err)
		return err != nil
	}
	for key := range part {
		delete(pending.records, key)
	}
	if len(pending.records) == 0 {
		close(pending.done)
		*pending = saving{}
	}
	wake(l.wake) // there may be more
	return true
}

// release ends a lease that has no more use. What is unsaved then has been neither acked nor copied.
func (l *lease) release() bool {
	s := l.scheduler
	s.mu.Lock()
	isRunning := func(h *held) bool { return h.place.key != nil }
	needed := l.wanted || l.order != nil && s.abandonCtx.Err() == nil && slices.ContainsFunc(slices.Collect(maps.Keys(s.started)), isRunning)
	if q := l.sequencer; q != nil && len(q.unsaved)+len(l.saving.records) > 0 && l.saving.err == nil {
		needed = true // a call that outlived its channel must not be repeated
	}
	if !needed {
		if s.lease = nil; l.saving.records != nil {
			s.sequencer = nil
		}
	}
	s.mu.Unlock()
	if needed {
		return false
	}
	_, _, _ = l.renew(0)
	if actual := s.sub.orderOfHandler(); s.sub.Handler() != "" && actual != l.order { // so that other instances need not find out for themselves
		if l.owner = s.id; actual != nil {
			l.owner += ":" + actual.Handler
		}
		_, _, _ = l.renew(0)
	}
	s.noteStore(nil)
	return true
}
