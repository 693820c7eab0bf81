package scheduler

import (
	"context"
	"fmt"
	"strings"
	"time"
)

const loadTimeout = time.Minute

// takeOver returns once the session may consume. In a pond with orders, that is when it owns
// its queue, or is known not to need to.
func (s *scheduler) takeOver(ctx context.Context, session *Session) error {
	for s.sub.Orders != nil {
		done, err := s.tryTakeOver(ctx, session)
		if err != nil {
			return err
		}
		s.update(func() { session.mayConsume, session.standby = done, !done })
		if done {
			break
		}
		if err := Sleep(ctx, standbyPause/2); err != nil {
			return err
		}
	}
	return nil
}

func (s *scheduler) tryTakeOver(ctx context.Context, session *Session) (bool, error) {
	s.mu.Lock()
	known, flows := s.sub.Handler() != "", s.flow <= FlowOne
	if s.lease != nil && !flows {
		s.lease.wanted = false
	}
	s.mu.Unlock()
	order := s.sub.orderOfHandler()
	switch {
	case order == nil && known, s.Unordered != nil:
		s.noteStore(nil)
		return true, nil
	case !flows:
		return false, nil
	case !known:
		presumed, everLeased, storeErr := s.presumedOrder(ctx)
		if order = presumed; order == nil {
			return s.tryAlone(ctx, session, everLeased, storeErr)
		}
	}

	// The lease alone would let an instance pass one that is frozen with earlier messages in hand.
	if vacant, err := session.channel.Vacant(ctx, true); !vacant {
		s.noteStore(nil) // it has no use for the store until then
		return false, err
	}
	l := s.takeLease(ctx, order)
	if l == nil {
		return false, nil
	}
	s.mu.Lock()
	q := s.sequencer
	s.mu.Unlock()
	if q == nil || q.Order != order {
		if q = s.loadSequencer(ctx, order); q == nil {
			return false, nil
		}
	}
	q.lease.Store(l)
	s.update(func() {
		s.sequencer, l.sequencer, session.repeating = q, q, map[string]struct{}{}
		if channel, ok := session.channel.(Backlogger); ok {
			q.adoptBacklogs(channel)
		}
		for _, k := range q.keys {
			if k.book != nil {
				k.book.ExpectRedeliveries()
				k.moved(later(k.book.Resume, time.Now())) // nothing could arrive meanwhile
			}
		}
		if s.Consumer == Replaceable && !s.ExactPrefetch {
			s.Prefetch = 0 // messages that await their turn need room
		}
	})
	session.order.Store(order)
	return true, session.channel.Own(ctx)
}

// presumedOrder is that of the handler which last owned the queue.
func (s *scheduler) presumedOrder(ctx context.Context) (_ *Order, everLeased bool, _ error) {
	orders := s.sub.Orders
	if orders.Uniform {
		return orders.Of(""), false, nil
	}
	ctx, cancel := context.WithTimeout(ctx, leaseCallTimeout)
	defer cancel()
	for _, store := range orders.Stores {
		owner, err := store.Owner(ctx, s.sub.Scope())
		if err != nil {
			return nil, false, err
		}
		if _, handler, isOrdered := strings.Cut(owner, ":"); isOrdered && orders.Of(handler) != nil {
			return orders.Of(handler), true, nil
		}
		everLeased = everLeased || owner != ""
	}
	return nil, everLeased, nil
}

// tryAlone lets one instance at a time fetch a message to learn who the handler is. Were there
// two, the messages that they return could change places.
func (s *scheduler) tryAlone(ctx context.Context, session *Session, everLeased bool, storeErr error) (bool, error) {
	if !everLeased { // or the store is down or has been flushed, so only the broker can tell
		switch ownership, err := session.channel.Ownership(ctx); {
		case err != nil || ownership == Owned:
			s.noteStore(nil)
			return false, err
		case ownership == Unowned && storeErr != nil:
			s.noteStore(storeErr)
			return false, nil
		}
	}
	if s.noteStore(nil); storeErr != nil { // which must not stop a handler that has no use for the store
		return session.channel.Vacant(ctx, false)
	}
	return s.takeLease(ctx, nil) != nil, nil
}

// seeksHandler reports a session that may have to return what it fetches. One message keeps its
// place, where several could end up behind those that a later session leaves. It needs s.mu.
func (s *scheduler) seeksHandler() bool {
	return s.sub.Orders != nil && s.Unordered == nil && !s.sub.isKnownUnordered() && s.session != nil && !s.session.isOrdered()
}

// loadSequencer returns nil if the store fails.
func (s *scheduler) loadSequencer(ctx context.Context, order *Order) *sequencer {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	records, err := order.Store.Load(ctx, s.sub.Scope())
	if s.noteStore(err); err != nil {
		return nil
	}
	q := newSequencer(s, order)
	q.load(records)
	s.update(func() { s.earlier, s.justBefore = nil, nil }) // they must not say that more was handled than the books do
	return q
}

// noteStore takes the result of a call to the order store.
func (s *scheduler) noteStore(err error) {
	if err != nil {
		s.sub.beginOutage(&s.sub.orderOutage, fmt.Errorf("the order store is down: %w", err))
	} else {
		s.sub.endOutage(&s.sub.orderOutage)
	}
}
