package scheduler

import "context"

// A quorum queue puts a closed channel's deliveries back in order only within limits: those of each
// consumer stay together, and they go behind any that were returned before and not fetched again.
// So an ordered session first fetches all that the last can have returned, and when it changes
// its consumer, what the old one still has takes tickets.

// startOrderedConsumer does nothing yet if the old consumer has a delivery that is about to be acked.
func (s *scheduler) startOrderedConsumer(ctx context.Context, session *Session, prefetch int) error {
	s.mu.Lock() // an update would wake the window's loop, to try again at once
	q := s.sequencer
	prefetch, window, saved := s.prepareReturns(session, prefetch)
	s.mu.Unlock()
	if saved == nil {
		return nil
	}
	select {
	case <-saved:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := s.startConsumer(ctx, session, prefetch); err != nil {
		return err
	}
	s.update(func() {
		if window < q.window { // only the broker's answer shows that the earlier acks have arrived
			q.setWindow(window)
		}
	})
	return nil
}

// prepareReturns returns the prefetch to use once saved is closed, and how many deliveries can then
// be unacked. saved is nil if no consumer may start.
func (s *scheduler) prepareReturns(session *Session, want int) (prefetch, window int, saved chan struct{}) {
	if s.session != session || s.stopping() || s.sequencer == nil || len(s.waiting()) > 0 {
		return 0, 0, nil
	}
	q, unacked := s.sequencer, 0
	for h := range s.started {
		if h.session != session {
			continue
		}
		if k := h.place.key; k != nil && h.place.number == 0 {
			if k.issueToAll(); h.place.number == 0 {
				return 0, 0, nil
			}
		}
		unacked++
	}
	if prefetch = want; !session.consumed {
		prefetch = max(want, q.window)
	}
	session.consumed = true
	return prefetch, unacked + prefetch, q.setWindow(max(q.window, unacked+prefetch))
}

// issueToAll gives tickets to the key's deliveries in memory, which stay there.
func (k *keyState) issueToAll() {
	if h := k.current; h != nil && h.place.number == 0 && h.session == k.sequencer.scheduler.session {
		k.issue(h)
	}
	for _, h := range k.fresh {
		k.issue(h)
		k.keepTicketed(h)
		if running := k.current; running != nil && running.place.number == 0 && h.earlier != nil && h.earlier == running.remembered {
			running.place.number = h.place.number // its success makes its redelivery a duplicate
		}
	}
	k.fresh = nil
}
