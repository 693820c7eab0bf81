package scheduler

import (
	"cmp"
	"context"
	"errors"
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

// takeLease returns nil if another has it or the store fails. With continued, no other has had it since we last did.
func (s *scheduler) takeLease(ctx context.Context, order *Order) (l *lease, continued bool) {
	s.mu.Lock()
	last := s.lease
	if last != nil {
		last.wanted = last.order == order
	}
	s.mu.Unlock()
	if last != nil && last.order == order {
		return last, true
	}
	if last != nil {
		wake(last.wake)
	}
	select {
	case <-s.leaseEnded:
	case <-ctx.Done():
		return nil, false
	}

	l = &lease{scheduler: s, order: order, stores: s.sub.Orders.Stores, owner: s.id, wanted: true, wake: make(chan struct{}, 1), ended: make(chan struct{})}
	if order != nil {
		l.stores, l.owner = []OrderStore{order.Store}, s.id+":"+order.Handler
	}
	previous, held, err := l.renew(leaseTTL)
	if !held || err != nil {
		return nil, false
	}
	s.update(func() { s.lease, s.leaseEnded = l, l.ended })
	go l.keep()
	return l, previous == l.owner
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
	var session *Session
	s.update(func() {
		if s.lease = nil; l.order != nil {
			s.sequencer, session = nil, s.session
			l.until.Store(new(time.Time))
		}
	})
	if session != nil {
		session.Lose(errLeaseTaken)
	}
	s.update(l.cancelCalls)
}

func (l *lease) renewAndReview() bool {
	s := l.scheduler
	previous, held, err := l.renew(leaseTTL)
	s.update(func() {
		q := l.sequencer
		if q == nil {
			return
		}
		if !l.valid() {
			l.cancelCalls()
		}
		if err == nil && previous != l.owner { // the store has lost its data
			q.setWindow(q.window)
			for _, k := range q.keys {
				k.changed()
			}
		}
		q.sendOverdueAway()
		q.forgetClosed()
	})
	return held || err != nil
}

// cancelCalls stops those whose messages the broker may have given to another. It needs s.mu.
func (l *lease) cancelCalls() {
	s := l.scheduler
	for h := range s.started {
		if h.session != s.session && h.place.key != nil && h.inSlot {
			h.Cancel(errLeaseEnded)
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
	if !needed {
		if s.lease = nil; l.saving.records != nil {
			s.sequencer = nil
		}
	}
	forgets := s.handlerKnown && s.sub.orderOfHandler() == nil
	s.mu.Unlock()
	if needed {
		return false
	}
	_, _, _ = l.renew(0)
	if forgets && l.order != nil { // or other instances would go on presuming that the queue is ordered
		l.owner = s.id
		_, _, _ = l.renew(0)
	}
	s.noteStore(nil)
	return true
}
