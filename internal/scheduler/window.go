package scheduler

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"
)

// The window is the handlers' slots and what they will start within windowHorizon. A consumer's
// prefetch is fixed, so the window changes when one consumer is replaced by another.
const (
	windowHorizon = 100 * time.Millisecond
	maxAhead      = 2000
	maxPrefetch   = math.MaxUint16
	maxBytesAhead = 64 << 20
	shrinkAfter   = 3 * time.Second

	// A delivery that has awaited only its ack for longWait gives up its place in the window.
	longWait       = 20 * time.Millisecond
	maxAwaitingAck = 1000

	// A short pause keeps what was fetched, since each return counts toward a delivery limit.
	releaseAfter = 5 * time.Second

	busyTick = 25 * time.Millisecond
	slowTick = time.Second
)

// consumer is one of a channel's, in turn.
type consumer struct{ prefetch, unacked int }

// pace is what is known of the work.
type pace struct {
	callTime    time.Duration // a moving average; zero until a call has ended
	successTime time.Duration // the same, of those that succeeded
	quickCall   time.Duration // that of the quickest of late
	longestCall time.Duration // of those that succeeded
	recent      float64       // calls ended within about the last windowHorizon
	passed      float64       // the same, of deliveries that were sent to wait with no call
	largest     float64       // of the recent bodies
	agedAt      time.Time

	tooWideSince time.Time
	overfull     bool
	asleep       bool // so any event must wake the window's loop
}

func (p *pace) noteCall(took time.Duration, succeeded bool) {
	if took = max(took, time.Microsecond); p.callTime == 0 {
		p.callTime = took
	}
	p.callTime += (took - p.callTime) / 16
	p.recent++
	if succeeded {
		p.longestCall = max(p.longestCall, took)
		p.successTime = cmp.Or(p.successTime, took)
		p.successTime += (took - p.successTime) / 16
		p.quickCall = min(took, cmp.Or(p.quickCall, took)*17/16+1)
	}
}

func (p *pace) startsWithin(horizon time.Duration, slots int) int {
	if p.callTime == 0 {
		return 0
	}
	return int(min(time.Duration(slots)*horizon/p.callTime, math.MaxInt32))
}

func (p *pace) age() {
	elapsed := float64(time.Since(p.agedAt)) / float64(windowHorizon)
	p.agedAt = time.Now()
	if p.asleep { // what was noted is what woke it
		return
	}
	p.recent *= math.Exp(-elapsed)
	p.passed *= math.Exp(-elapsed)
	p.largest *= math.Exp(-elapsed / 100)
}

// wantedWindow needs s.mu, as do the other methods that take no context.
func (s *scheduler) wantedWindow() int {
	replaceable := s.Consumer == Replaceable
	switch {
	case replaceable && s.flow >= FlowWait, s.risksDeliveryLimit():
		return 0
	case replaceable && (s.flow == FlowOne || s.seeksHandler()):
		return 1
	case s.Prefetch > 0:
		return s.Prefetch
	}
	p := &s.pace
	// Recent calls are as few as the window allowed, so they are only a rough limit.
	ahead := min(p.startsWithin(windowHorizon, s.Concurrency), int(8*p.recent))
	if s.limiter.holdsLine() {
		ahead = max(1, min(ahead, s.limiter.startsWithin(windowHorizon)))
	}
	return s.slotsInUse() + min(ahead+int(8*p.passed), maxAhead, maxBytesAhead/int(p.largest+1))
}

// slotsInUse leaves out those that a rate would leave empty.
func (s *scheduler) slotsInUse() int {
	if s.limiter.holdsLine() {
		return min(s.Concurrency, 2*s.busy+s.limiter.Burst)
	}
	return s.Concurrency
}

type windowChange int

const (
	keepConsumer windowChange = iota
	startConsumer
	replaceConsumer
	cancelConsumer
	releaseChannel
)

func (s *scheduler) nextChange(c *consumer, want int) windowChange {
	waiting := s.inLine()
	switch {
	case s.reopen && s.busy+len(s.started) == 0:
		return releaseChannel
	case s.releases() && time.Since(s.flowSince) >= releaseAfter && s.busy+len(s.started) == 0 &&
		!slices.ContainsFunc(s.waiting(), func(h *held) bool { return h.mustNotReturn }):
		return releaseChannel
	case c == nil && want > 0 && waiting == 0 && s.busy < s.Concurrency:
		return startConsumer
	case c == nil || s.Consumer != Replaceable:
		return keepConsumer
	case want == 0 || s.isTooWide(c, want):
		return cancelConsumer
	case s.isTooNarrow(c, want), waiting == 0 && s.busy < min(s.Concurrency, want) && s.isClogged(c):
		return replaceConsumer
	}
	return keepConsumer
}

// releases reports whether the flow is one in which the channel is closed after a while.
func (s *scheduler) releases() bool {
	return s.flow == FlowNone && s.Consumer != Permanent || s.flow == FlowWait && s.Consumer == Replaceable
}

func (s *scheduler) isTooNarrow(c *consumer, want int) bool {
	slots := s.slotsInUse()
	if s.Prefetch > 0 || c.prefetch < slots {
		return c.prefetch < want
	}
	ahead := want - slots
	return ahead > 2*(c.prefetch-slots) && ahead >= max(4, slots/8)
}

func (s *scheduler) isTooWide(c *consumer, want int) bool {
	p := &s.pace
	switch {
	case s.Prefetch > 0 && c.prefetch > s.Prefetch: // as an ordered session's first can be
		return true
	case s.Prefetch > 0 || 4*(want-s.slotsInUse()) >= c.prefetch-s.slotsInUse():
		p.tooWideSince = time.Time{}
	case p.tooWideSince.IsZero():
		p.tooWideSince = time.Now()
	}
	return p.overfull || !p.tooWideSince.IsZero() && time.Since(p.tooWideSince) >= shrinkAfter
}

func (s *scheduler) isWindowFull() bool {
	return s.session != nil && s.session.consumer != nil && s.session.consumer.unacked >= s.session.consumer.prefetch
}

// isClogged reports that deliveries which only await their acks are keeping new ones out.
func (s *scheduler) isClogged(c *consumer) bool {
	if c.unacked < c.prefetch || s.awaitingAck == 0 || s.awaitingAck >= maxAwaitingAck {
		return false
	}
	clogged, bytes := false, 0
	for h := range s.started {
		if !h.awaitingAck.IsZero() {
			clogged = clogged || h.consumer == c && time.Since(h.awaitingAck) >= longWait
			bytes += h.size
		}
	}
	return clogged && bytes < maxBytesAhead
}

// mayGiveBack is for a window that follows the work, which has several slots and so no order to keep.
func (s *scheduler) mayGiveBack(h *held) bool {
	return s.Prefetch == 0 && !h.mustNotReturn && !s.keepsOrder(h.session)
}

func (s *scheduler) keepsOrder(session *Session) bool {
	return s.serial || session.isOrdered()
}

func (s *scheduler) giveBack(h *held) {
	h.fetched.GiveBack()
	s.leave(h)
}

func (s *scheduler) nextTick() <-chan time.Time {
	p := &s.pace
	if p.asleep = p.recent+p.passed < 0.1 && s.awaitingAck == 0 && !s.reopen && (s.holdOff == 0 || s.session.consumer != nil); !p.asleep {
		return time.After(busyTick)
	}
	if !p.tooWideSince.IsZero() || s.releases() {
		return time.After(slowTick)
	}
	return nil
}

// steerWindow returns when the subscription is stopping, or the session has ended or is to be released.
func (s *scheduler) steerWindow(ctx context.Context, session *Session) error {
	for {
		s.mu.Lock()
		if s.session != session {
			s.mu.Unlock()
			return context.Cause(session.ctx)
		}
		if s.pace.age(); s.batcher != nil {
			s.batcher.resize()
		}
		want := s.wantedWindow()
		change := s.nextChange(session.consumer, want)
		if change == cancelConsumer && want > 0 {
			s.takeWaiting(s.mayGiveBack, s.giveBack)
			s.pace.overfull = true // and so are those still on their way
		}
		tick := s.nextTick()
		s.mu.Unlock()

		cancelled, err := false, error(nil)
		if change == releaseChannel {
			return nil
		}
		if change == replaceConsumer || change == cancelConsumer {
			cancelled, err = s.cancelConsumer(session.ctx, session) // cut short by a stop, it would let acks overtake it
		}
		if session.isOrdered() && change == startConsumer {
			err = s.startOrderedConsumer(ctx, session, want)
		} else if change == startConsumer || change == replaceConsumer && cancelled && !s.keepsOrder(session) {
			err = s.startConsumer(ctx, session, want)
		}
		if err != nil {
			return err
		}
		select {
		case <-tick:
		case <-s.wakeWindow:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (s *scheduler) startConsumer(ctx context.Context, session *Session, prefetch int) error {
	s.mu.Lock()
	session.consumer = &consumer{prefetch: prefetch}
	s.mu.Unlock()
	return session.channel.Consume(ctx, prefetch)
}

func (s *scheduler) cancelConsumer(ctx context.Context, session *Session) (bool, error) {
	cancelled, err := session.channel.Cancel(ctx, s.keepsOrder(session))
	if cancelled {
		s.update(func() { session.consumer, s.pace.overfull, s.pace.tooWideSince = nil, false, time.Time{} })
	}
	return cancelled, err
}
