package scheduler

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

const (
	minReopenPause = 100 * time.Millisecond
	maxReopenPause = 5 * time.Second
	followWithin   = time.Second
	standbyPause   = 500 * time.Millisecond
)

// Session is a subscription's time on one channel.
type Session struct {
	scheduler *scheduler
	channel   Channel
	// ctx ends with the channel, or when handlers are cancelled. A copy is pointless after that.
	ctx       context.Context
	end       context.CancelCauseFunc
	opened    time.Time
	delivered atomic.Bool
	// order is set before it consumes, and checked against the handler's at the first call.
	order        atomic.Pointer[Order]
	orderChecked atomic.Bool

	// The scheduler's lock guards the rest.
	consumer *consumer
	// moreMayFollow is until when a stop waits for deliveries like the last, which must not be returned.
	moreMayFollow time.Time
	consumed      bool
	repeating     map[string]struct{} // the keys of which a redelivery is to run
	standby       bool
	mayConsume    bool
	acks          []sentAck
	ackCount      int
}

// Context ends with the session.
func (session *Session) Context() context.Context { return session.ctx }

func (session *Session) isOrdered() bool { return session.order.Load() != nil }

// Slots is how many calls can run at once.
func (session *Session) Slots() int {
	session.scheduler.mu.Lock()
	defer session.scheduler.mu.Unlock()
	return session.scheduler.Concurrency
}

// Stopping reports that the subscription is closing.
func (session *Session) Stopping() bool { return session.scheduler.stopping() }

// EndedCleanly reports that the session has ended with its channel sound.
func (session *Session) EndedCleanly() bool {
	return errors.Is(context.Cause(session.ctx), context.Canceled)
}

// SetStandby says whether the broker is giving the queue's messages to another instance alone.
// A delivery shows that it is not.
func (session *Session) SetStandby(standby bool) {
	session.scheduler.update(func() { session.standby = standby })
}

// Lose ends a session whose channel has gone. Its running calls go on.
func (session *Session) Lose(cause error) {
	s := session.scheduler
	s.update(func() {
		if s.session == session {
			s.rememberUnacked(session, cause)
			s.endSession(session, cause)
		}
		session.end(cause)
	})
}

// endSession needs s.mu.
func (s *scheduler) endSession(session *Session, cause error) {
	session.end(cause)
	if s.session != session {
		return
	}
	s.session, s.status.linkErr, s.reopen = nil, cause, false
	s.pace.overfull, s.pace.tooWideSince = false, time.Time{}
	s.leaveWaiting(func(*held) bool { return true })
	if s.lease != nil {
		s.lease.wanted = false
		s.cancelUnleased()
	}
	for h := range s.started {
		if timedOut := errors.Is(cause, ErrConsumerTimeout); h.inSlot && (h.session == session || timedOut) {
			s.watchForStuck(h, "its channel ended", timedOut)
		}
	}
}

// openSession returns a session that is consuming, unless the flow forbids that.
func (s *scheduler) openSession(ctx context.Context) (*Session, error) {
	session := &Session{scheduler: s, mayConsume: s.sub.Orders == nil, standby: s.sub.Orders != nil}
	session.ctx, session.end = context.WithCancelCause(s.handlerCtx)
	var err error
	if session.channel, err = s.open(ctx, session); err != nil {
		session.end(err)
		s.update(func() { s.status.linkErr = err })
		return nil, err
	}
	var want int
	var holdsOff bool
	s.update(func() {
		s.session, session.opened, s.justBeforeUntil = session, time.Now(), time.Now().Add(keepJustBefore)
		want, holdsOff = s.wantedWindow(), s.risksDeliveryLimit()
	})
	if holdsOff {
		s.sub.Log().Warn("fetching nothing for now", "reason", errNearLimit)
	}
	if want > 0 && s.sub.Orders == nil {
		err = s.startConsumer(ctx, session, want)
	}
	if err != nil {
		s.closeSession(session, err)
		return nil, err
	}
	return session, nil
}

// closeSession takes a nil cause for a channel that is sound and has no call running.
func (s *scheduler) closeSession(session *Session, cause error) {
	if cause != nil {
		session.Lose(cause)
	} else {
		s.update(func() { s.endSession(session, nil) })
	}
	session.channel.Close()
}

// run consumes until the subscription stops, and returns once it has drained.
func (s *scheduler) run(session *Session, err error) {
	for pause := minReopenPause; ; pause = min(2*pause, maxReopenPause) {
		if session != nil {
			opened := time.Now()
			if err = s.serve(session); s.stopping() {
				break
			}
			if s.closeSession(session, err); session.delivered.Load() || time.Since(opened) > time.Second {
				pause = minReopenPause
			}
		}
		session = nil
		switch {
		case s.stopping(), errors.Is(err, errOtherOrder):
		case err == nil:
			s.awaitFlow()
		case errors.Is(err, ErrStandby):
			_ = Sleep(s.fetchCtx, standbyPause)
		default:
			s.sub.Log().Warn("not consuming; trying again", "error", err)
			_ = Sleep(s.fetchCtx, pause)
		}
		if s.stopping() {
			break
		}
		session, err = s.openSession(s.fetchCtx)
	}
	s.drain(session)
}

func (s *scheduler) serve(session *Session) error {
	ctx, cancel := context.WithCancel(session.ctx)
	defer cancel()
	defer context.AfterFunc(s.fetchCtx, cancel)()
	err := s.takeOver(ctx, session)
	if err == nil {
		err = s.steerWindow(ctx, session)
	}
	if session.ctx.Err() != nil {
		return context.Cause(session.ctx) // it says more than a call that it cut short
	}
	return err
}

func (s *scheduler) awaitFlow() {
	for {
		s.mu.Lock()
		flows := s.flow <= FlowOne
		s.mu.Unlock()
		if flows || s.stopping() {
			return
		}
		select {
		case <-s.wakeWindow:
		case <-s.fetchCtx.Done():
		}
	}
}

// drain keeps the channel open for the acks of running calls. Closing it then returns whatever
// is left to the front of the queue, and only then hands a sole consumer's queue over.
func (s *scheduler) drain(session *Session) {
	s.update(s.leaveUnfinishable)
	// Each ack would fetch a message that another instance could be handling.
	if session != nil && session.consumer != nil && s.Consumer == Replaceable && !s.keepsOrder(session) {
		ctx, cancel := context.WithTimeout(session.ctx, CloseGrace)
		_, _ = s.cancelConsumer(ctx, session)
		cancel()
	}
	for !s.isIdle() && s.abandonCtx.Err() == nil {
		select {
		case <-s.wakeWindow:
		case <-time.After(busyTick):
		case <-s.abandonCtx.Done():
		}
	}
	if session != nil {
		s.closeSession(session, nil)
	}
}

// leaveUnfinishable keeps only the deliveries that another return would harm. It needs s.mu.
func (s *scheduler) leaveUnfinishable() {
	mayFinish := s.mayFinish()
	s.leaveWaiting(func(h *held) bool { return !h.mustNotReturn || !mayFinish })
}

func (s *scheduler) isIdle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leaveUnfinishable()
	return s.busy+len(s.started)+len(s.waiting()) == 0 && (s.session == nil || time.Now().After(s.session.moreMayFollow))
}
