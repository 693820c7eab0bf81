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
	known, flows := s.handlerKnown, s.flow <= FlowOne
	if s.lease != nil && !flows {
		s.lease.wanted = false
	}
	s.mu.Unlock()
	order, storeErr := s.sub.orderOfHandler(), error(nil)
	if !known && s.Unordered == nil {
		order, storeErr = s.presumedOrder(ctx)
	}
	switch {
	case order == nil && known, s.Unordered != nil:
		s.noteStore(nil)
		return true, nil
	case !flows:
		return false, nil
	case order == nil:
		return s.tryAlone(ctx, session, storeErr)
	}

	// The lease alone would let an instance pass one that is frozen with earlier messages in hand.
	if vacant, err := session.channel.Vacant(ctx, true); !vacant {
		return false, err
	}
	l, continued := s.takeLease(ctx, order)
	if l == nil {
		return false, nil
	}
	q := s.sequencer
	if !continued || q == nil || q.Order != order {
		if q = s.loadSequencer(ctx, order); q == nil {
			return false, nil
		}
	}
	q.lease.Store(l)
	s.update(func() {
		s.sequencer, l.sequencer = q, q
		for _, k := range q.keys {
			if k.book != nil {
				k.book.ExpectRedeliveries()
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
func (s *scheduler) presumedOrder(ctx context.Context) (*Order, error) {
	orders := s.sub.Orders
	if orders.Uniform {
		return orders.Of(""), nil
	}
	ctx, cancel := context.WithTimeout(ctx, leaseCallTimeout)
	defer cancel()
	for _, store := range orders.Stores {
		owner, err := store.Owner(ctx, s.sub.Scope())
		if err != nil {
			return nil, err
		}
		if _, handler, isOrdered := strings.Cut(owner, ":"); isOrdered && orders.Of(handler) != nil {
			return orders.Of(handler), nil
		}
	}
	return nil, nil
}

// tryAlone lets one instance at a time fetch a message to learn who the handler is. Were there
// two, the messages that they return could change places.
func (s *scheduler) tryAlone(ctx context.Context, session *Session, storeErr error) (bool, error) {
	if storeErr != nil { // which must not stop a handler that has no use for the store
		return session.channel.Vacant(ctx, false)
	}
	l, _ := s.takeLease(ctx, nil)
	return l != nil, nil
}

// loadSequencer returns nil if the store fails.
func (s *scheduler) loadSequencer(ctx context.Context, order *Order) *sequencer {
	s.update(func() { s.sequencer = nil })
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	records, err := order.Store.Load(ctx, s.sub.Scope())
	if s.noteStore(err); err != nil {
		return nil
	}
	q := newSequencer(s, order)
	q.load(records)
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
