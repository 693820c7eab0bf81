package scheduler

import (
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	// Deliveries are prepared when they are expected to start within this time.
	prepareHorizon = 50 * time.Millisecond
	maxPrepared    = 1024
	// Nothing is prepared ahead for calls this long, which hardly feel a round trip.
	slowCall = 20 * time.Millisecond
)

// Preparer is a middleware that can make its round trip for many calls at once, before they start.
type Preparer interface {
	// Prepare may set each delivery's Prepared. The messages have been through no middleware yet.
	// With ahead, some of the calls must wait for a slot.
	Prepare(deliveries []*Delivery, messages []*message.Message, ahead bool)
}

// Prepared is a [Preparer]'s work for one call.
type Prepared interface {
	// Discard undoes it, since there was no such call.
	Discard(*Delivery)
}

// SetPreparer makes p the subscription's preparer, if it has none and its subscriber is ours.
func (s *Subscription) SetPreparer(p Preparer) {
	if sc := s.scheduler; sc != nil {
		sc.update(func() {
			if sc.preparer == nil {
				sc.preparer = p
			}
		})
	}
}

// prepares is false while a probe is to find out by itself whether calls can go on. It needs s.mu.
func (s *scheduler) prepares() bool {
	return s.preparer != nil && !s.probes() && !s.stopping()
}

// toPrepare is how many deliveries to prepare now. It needs s.mu.
func (s *scheduler) toPrepare() int {
	if len(s.fetched) == 0 || len(s.preparing) > 0 || !s.prepares() || !s.mayStart() {
		return 0
	}
	ahead := 0
	if s.pace.callTime < slowCall {
		ahead = min(s.pace.startsWithin(prepareHorizon, s.Concurrency), maxPrepared)
	}
	if s.limiter.holdsLine() {
		ahead = min(ahead, s.limiter.startsWithin(prepareHorizon))
	}
	room := s.slotsInUse() - s.busy + ahead - len(s.ready)
	if room < ahead/2 { // enough are ready to let a larger batch gather
		return 0
	}
	return min(room, len(s.fetched), maxPrepared)
}

func (s *scheduler) prepareLoop() {
	for {
		select {
		case <-s.wakePreparer:
			s.prepareBatch()
		case <-s.fetchCtx.Done():
			return
		}
	}
}

func (s *scheduler) prepareBatch() {
	s.mu.Lock()
	n := s.toPrepare()
	batch := append([]*held(nil), s.fetched[:n]...)
	clear(s.fetched[:n])
	s.preparing, s.fetched = batch, s.fetched[n:]
	preparer, ahead := s.preparer, len(s.ready)+n > s.Concurrency-s.busy || s.limiter != nil
	toCall := batch
	if q := s.sequencer; q != nil && len(q.blocked) > 0 {
		toCall = q.toPrepare(batch)
	}
	s.mu.Unlock()
	if n == 0 {
		return
	}

	deliveries, messages := make([]*Delivery, 0, n), make([]*message.Message, 0, n)
	for _, h := range toCall {
		if h.decode() {
			deliveries, messages = append(deliveries, &h.Delivery), append(messages, h.decoded)
		}
	}
	preparer.Prepare(deliveries, messages, ahead)

	s.update(func() {
		s.preparing, s.ready = nil, append(s.ready, batch...)
		if s.stopping() {
			s.leaveUnfinishable()
		}
		if batch[0].session != s.session {
			s.takeWaiting(func(h *held) bool { return h.session != s.session }, s.leave)
		} else if s.session.isOrdered() && slices.ContainsFunc(s.fetched, func(h *held) bool { return h.divert != nil }) {
			for _, h := range slices.Clone(s.fetched) {
				s.admitDiverted(h)
			}
		}
	})
}
