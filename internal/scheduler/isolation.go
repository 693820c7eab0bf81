package scheduler

import (
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	allCalls = math.MaxInt32
	// A suspect waits this long for running handlers, and holds new ones back this long.
	// Past that it runs beside them, since one slow handler must not stop all the others.
	isolationTimeout = 5 * time.Second
	// If running handlers outlast isolationTimeout, skip isolation for this long.
	skipIsolationFor = time.Minute
)

// RunAlone fetches a suspect once it can run with no other handler beside it, so that a crash
// while it is unsettled is evidence against it. It returns once the suspect has been settled.
// Fetch returns nil if there is none.
func (session *Session) RunAlone(fetch func() (*Arrival, error)) (found bool, err error) {
	s := session.scheduler
	ctx, cancel := context.WithCancel(session.ctx)
	defer cancel()
	defer context.AfterFunc(s.fetchCtx, cancel)()
	if err := s.group.gate.rest(ctx); err != nil {
		return false, err
	}
	if err := s.reserveSlot(ctx); err != nil {
		return false, err
	}
	var arrival *Arrival
	endIsolation, err := s.group.gate.isolate(ctx)
	if err == nil {
		defer endIsolation()
		arrival, err = fetch()
	}
	if arrival == nil {
		s.update(func() { s.busy-- })
		return false, err
	}

	h := session.newHeld(*arrival)
	h.ended, h.inSlot, h.RunsAlone = make(chan struct{}), true, true
	if order := session.order.Load(); order != nil {
		h.readKey(order)
	}
	var runs bool
	s.update(func() {
		s.started[h] = struct{}{}
		if call := s.earlierCallOf(h); s.session == session && session.isOrdered() {
			h.earlier = call
			runs = s.sequencer.admit(h) || s.takeBack(h)
		} else {
			runs = !s.admitRedelivery(call, h)
		}
		if !runs {
			s.freeSlot(h)
		}
	})
	if runs {
		s.settle(h, s.call(h))
		s.update(func() { s.freeSlot(h) })
	}
	<-h.ended
	return true, nil
}

// takeBack reports whether a suspect has just been given its key's turn, and may run. It needs s.mu.
func (s *scheduler) takeBack(h *held) bool {
	if len(s.ready) == 0 || s.ready[0] != h {
		return false
	}
	s.started[s.takeFirst()] = struct{}{}
	return s.sequencer.admit(h)
}

// reserveSlot takes the next free slot, ahead of the deliveries in line.
func (s *scheduler) reserveSlot(ctx context.Context) error {
	granted := make(chan struct{})
	s.update(func() { s.slotsWanted = append(s.slotsWanted, granted) })
	select {
	case <-granted:
		return nil
	case <-ctx.Done():
		s.update(func() {
			if s.slotsWanted = slices.DeleteFunc(s.slotsWanted, func(ch chan struct{}) bool { return ch == granted }); isClosed(granted) {
				s.busy--
			}
		})
		return ctx.Err()
	}
}

// isolationGate lets one suspect at a time run with no other handler of the group beside it.
type isolationGate struct {
	calls, suspect *semaphore.Weighted
	restUntil      atomic.Pointer[time.Time]
	skipUntil      time.Time // the holder of suspect owns it
}

func newIsolationGate() *isolationGate {
	return &isolationGate{calls: semaphore.NewWeighted(allCalls), suspect: semaphore.NewWeighted(1)}
}

func (g *isolationGate) join(ctx context.Context) bool {
	return g.calls.TryAcquire(1) || g.calls.Acquire(ctx, 1) == nil
}

func (g *isolationGate) leave() { g.calls.Release(1) }

// rest gives the other handlers twice the time that the last suspect cost them, so that many
// suspects cannot starve them.
func (g *isolationGate) rest(ctx context.Context) error {
	if until := g.restUntil.Load(); until != nil {
		return Sleep(ctx, time.Until(*until))
	}
	return nil
}

// isolate waits for the running calls if it can. The isolation ends by itself after isolationTimeout.
func (g *isolationGate) isolate(ctx context.Context) (end func(), err error) {
	if err := g.suspect.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	began := time.Now()
	alone := began.After(g.skipUntil) && g.awaitCalls(ctx)
	release := sync.OnceFunc(func() {
		if alone {
			g.calls.Release(allCalls)
			g.restUntil.Store(new(time.Now().Add(2 * time.Since(began))))
		}
		g.suspect.Release(1)
	})
	limit := time.AfterFunc(isolationTimeout, release)
	return func() {
		limit.Stop()
		release()
	}, nil
}

func (g *isolationGate) awaitCalls(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, isolationTimeout)
	defer cancel()
	if g.calls.Acquire(ctx, allCalls) != nil {
		g.skipUntil = time.Now().Add(skipIsolationFor)
		return false
	}
	return true
}
