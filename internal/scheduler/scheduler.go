package scheduler

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/delivery"
)

const maxRecordsInPlace = 1024

// scheduler runs one subscription's held deliveries, across any number of reconnects.
type scheduler struct {
	Settings
	sub      *Subscription
	group    *Group
	open     Open
	out      chan *message.Message
	offering sync.RWMutex
	lifetime
	wakeWindow, wakePreparer chan struct{}

	mu      sync.Mutex
	session *Session // nil while there is no channel
	// A delivery is in one of these, in this order.
	fetched, preparing, ready []*held
	started                   map[*held]struct{}

	busy                int // slots
	waitingBytes        int
	awaitingAck         int
	preparer            Preparer
	flow, brakeFlow     Flow
	flowSince           time.Time
	probe               *held           // the one call that may run while the flow is in doubt
	backoffs            int             // postponements that have yet to end
	slotsWanted         []chan struct{} // by suspects
	stoppedAt           time.Time
	earlier, justBefore earlierCalls
	justBeforeUntil     time.Time
	pace                pace
	status              status
	holdOff             time.Duration              // how long a session must last before it consumes
	recordsInPlace      map[uint64]delivery.Record // by fingerprint

	serial   bool // Concurrency is 1, or was before it counted batches
	reopen   bool // since a consumer that cannot be replaced needs another prefetch
	batching *Batching
	batcher  *batcher
	limiter  *limiter

	id         string // as an owner
	leases     int    // that it has had
	lastOwner  string // its name in the last of them
	lease      *lease
	leaseEnded chan struct{}
	sequencer  *sequencer // as the last lease left it
}

// update makes a change under the lock, and then starts whatever that allows.
func (s *scheduler) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.dispatch()
}

// dispatch needs s.mu, as do the unexported methods below, apart from work.
func (s *scheduler) dispatch() {
	for h := s.next(); h != nil; h = s.next() {
		go s.work(h)
	}
	if s.batcher != nil {
		s.batcher.dispatch()
	}
	if s.limiter != nil {
		s.limiter.dispatch()
	}
	if s.toPrepare() > 0 {
		wake(s.wakePreparer)
	}
	if s.pace.asleep || s.session == nil || s.session.consumer == nil || s.stopping() {
		wake(s.wakeWindow)
	}
	s.refreshStatus()
}

func wake(ch chan struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

func (s *scheduler) mayStart() bool {
	if s.session == nil || s.session.isOrdered() && (s.lease == nil || s.sub.orderOutage.Load() != nil || !s.lease.valid()) {
		return false
	}
	return s.flow <= FlowOne && (s.probe == nil || !s.probes()) && s.backoffs == 0 && !s.reopen && (!s.stopping() || s.mayFinish())
}

// mayFinish reports that a stopping subscription has time for another of the calls that it kept.
func (s *scheduler) mayFinish() bool {
	if s.stoppedAt.IsZero() {
		s.stoppedAt = time.Now()
	}
	return s.flow == FlowFull && !s.probes() && time.Since(s.stoppedAt)+2*s.pace.callTime < s.DrainTimeout
}

func (s *scheduler) probes() bool { return s.flow == FlowOne || s.sub.outage.Load() != nil }

// next gives a slot to the first delivery in line, if it may start.
func (s *scheduler) next() *held {
	if s.busy >= s.Concurrency || !s.mayStart() {
		return nil
	}
	if len(s.slotsWanted) > 0 {
		close(s.slotsWanted[0])
		s.slotsWanted = s.slotsWanted[1:]
		s.busy++
		return s.next()
	}
	h := s.takeAdmitted()
	if h == nil {
		return nil
	}
	s.busy++
	if s.started[h], h.inSlot = struct{}{}, true; s.batcher != nil {
		s.batcher.started(h)
	}
	if s.probes() {
		s.probe = h
	}
	return h
}

// takeAdmitted returns the first delivery that has its key's turn and is within its rate.
func (s *scheduler) takeAdmitted() *held {
	l := s.limiter
	if l != nil {
		if h := l.takeDue(); h != nil {
			return h
		}
	}
	for l == nil || l.mayTakeNext() {
		if h := s.takeFirst(); h == nil || (!s.session.isOrdered() || s.sequencer.admit(h)) && (l == nil || l.admit(h)) {
			return h
		}
	}
	return nil
}

func (s *scheduler) inLine() int { return len(s.fetched) + len(s.preparing) + len(s.ready) }

func (s *scheduler) takeFirst() *held {
	line := &s.ready
	if len(s.ready) == 0 && len(s.preparing) == 0 && !s.prepares() {
		line = &s.fetched
	}
	if len(*line) == 0 {
		return nil
	}
	h := (*line)[0]
	(*line)[0], *line = nil, (*line)[1:]
	s.waitingBytes -= h.size
	return h
}

// work keeps a slot for as long as there is a delivery to start.
func (s *scheduler) work(h *held) {
	for h != nil {
		err, began := ErrInterrupted, time.Now()
		if s.group.gate.join(s.fetchCtx) {
			err = s.call(h)
			s.group.gate.leave()
		}
		took, succeeded := time.Since(began), err == nil && !h.Resolved()
		s.settle(h, err)

		s.mu.Lock()
		s.pace.noteCall(took, succeeded)
		s.freeSlot(h)
		h = s.next()
		s.dispatch()
		s.mu.Unlock()
	}
}

func (s *scheduler) freeSlot(h *held) {
	if h.inSlot {
		h.inSlot = false
		s.busy--
	}
	if s.probe == h {
		s.probe = nil
	}
	delete(s.status.stuck, h)
}

func (s *scheduler) markAwaitingAck(h *held, since time.Time) {
	if h.awaitingAck.IsZero() {
		h.awaitingAck = since
		s.awaitingAck++
	}
}

func (s *scheduler) unmarkAwaitingAck(h *held) {
	if !h.awaitingAck.IsZero() {
		h.awaitingAck = time.Time{}
		s.awaitingAck--
	}
}

// resume puts a delivery that was set aside at the front of the line.
func (s *scheduler) resume(h *held) {
	s.unmarkAwaitingAck(h)
	s.enqueue(h, true)
}

// remove is the end of every delivery that has been started or set aside.
func (s *scheduler) remove(h *held, acked bool) {
	delete(s.started, h)
	s.unmarkAwaitingAck(h)
	if !acked {
		s.noteUncopied(h)
	}
	if h.remembered != nil {
		s.completeEarlierCall(h, acked)
	}
	if k := h.place.key; k != nil {
		k.removed(h, acked)
	}
	if h.ended != nil {
		close(h.ended)
	}
}

// Receive takes a consumer's delivery, and does not block.
func (session *Session) Receive(a Arrival) {
	s, h := session.scheduler, session.newHeld(a)
	session.delivered.Store(true)
	early, order := a.Expired && h.earlyBy() > 0, session.order.Load()
	if order != nil {
		h.readKey(order)
	}
	if l := s.sub.limit.Load(); l != nil && (l.Key == nil || h.decode()) {
		h.keyErr = cmp.Or(h.keyErr, h.readLimitKey(l))
	}
	s.update(func() {
		if s.session != session {
			s.noteUncopied(h)
			return
		}
		h.consumer, session.standby, s.holdOff = session.consumer, false, 0
		h.consumer.unacked++
		if session.moreMayFollow = (time.Time{}); h.mustNotReturn {
			session.moreMayFollow = time.Now().Add(followWithin)
		}
		s.pace.largest = max(s.pace.largest, float64(h.size))
		if record, waited := s.recordsInPlace[h.Fingerprint]; waited && h.Redelivered {
			h.Record = record
		}
		switch call := s.earlierCallOf(h); {
		case order != nil && (!early || h.divert != nil): // whatever becomes of it must follow its key's order
			h.earlier = call
			s.enqueue(h, false)
			s.admitDiverted(h)
		case s.admitRedelivery(call, h):
		case h.divert != nil:
			s.setAside(h, h.divert)
		case early:
			s.holdUntilDue(h)
		case (s.pace.overfull || s.waitingBytes > 2*maxBytesAhead) && s.mayGiveBack(h):
			s.pace.overfull = true
			s.giveBack(h)
			wake(s.wakeWindow)
		default:
			s.enqueue(h, false)
		}
	})
}

// admitRedelivery reports whether this process has had the message before, and has dealt with that.
func (s *scheduler) admitRedelivery(call *earlierCall, h *held) bool {
	switch {
	case call == nil || !call.running && errors.Is(call.failure, errNotHandled) && h.consumer != nil:
		return false
	case call.running:
		s.started[h], call.redelivery = struct{}{}, h
	default:
		s.admitAfter(call, h)
	}
	return true
}

func (s *scheduler) admitAfter(call *earlierCall, h *held) {
	switch {
	case call.failure == nil:
		s.setAside(h, asDuplicate(errAlreadyHandled))
	case !errors.Is(call.failure, errNotHandled):
		h.failure = call.failure
		s.setAside(h, func(d *Delivery) error { return d.Fail(call.failure) })
	case h.consumer == nil: // a suspect, which must not run in company
		s.setAside(h, func(d *Delivery) error { return d.PutOff(errNotHandled) })
	default:
		s.enqueue(h, true)
	}
}

// enqueue puts a delivery in line, unless it is on its way back to the queue.
func (s *scheduler) enqueue(h *held, first bool) {
	if s.session != h.session || s.stopping() && (first || !h.mustNotReturn || !s.mayFinish()) {
		s.leave(h)
		return
	}
	delete(s.started, h)
	s.waitingBytes += h.size
	if first {
		at := 0
		for at < len(s.ready) && s.ready[at].sequence > 0 && s.ready[at].sequence < h.sequence { // a batch returns in any order
			at++
		}
		s.ready = slices.Insert(s.ready, at, h)
	} else {
		s.fetched = append(s.fetched, h)
	}
}

// setAside settles a delivery in the background, with no slot and no call.
func (s *scheduler) setAside(h *held, decide func(*Delivery) error) {
	s.started[h] = struct{}{}
	go func() { s.settle(h, decide(&h.Delivery)) }()
}

// leave lets go of a delivery that will not be started, and of what was prepared for it.
func (s *scheduler) leave(h *held) {
	s.started[h] = struct{}{}
	go func() {
		h.discardPrepared()
		h.whenStepsEnd(func() { s.update(func() { s.remove(h, false) }) })
	}()
}

// postpone is called without s.mu, and before the delivery gives up its slot.
func (s *scheduler) postpone(h *held, pause time.Duration) {
	s.update(func() {
		s.backoffs++
		time.AfterFunc(pause, func() { s.update(func() { s.backoffs-- }) })
		if h.Subscription.inPlace.Load() { // a pause or a reconnect must not start its retries again
			if s.recordsInPlace == nil || len(s.recordsInPlace) >= maxRecordsInPlace {
				s.recordsInPlace = map[uint64]delivery.Record{}
			}
			s.recordsInPlace[h.Fingerprint] = h.Record
		}
		s.requeue(h)
		s.beginBatches()
	})
}

func (s *scheduler) requeue(h *held) {
	again, first := h.renewed(), h.key == "" || h.place.key != nil // an early copy must not pass its key's redeliveries
	again.sequence = h.sequence
	if k := h.place.key; k != nil {
		k.current, again.place, h.place = again, h.place, place{}
	}
	s.remove(h, false)
	s.enqueue(again, first)
}

func (s *scheduler) waiting() []*held { return slices.Concat(s.ready, s.preparing, s.fetched) }

// takeWaiting passes to take each delivery in line that meets the condition, but for any being prepared.
func (s *scheduler) takeWaiting(condition func(*held) bool, take func(*held)) {
	for _, line := range []*[]*held{&s.ready, &s.fetched} {
		*line = slices.DeleteFunc(*line, func(h *held) bool {
			if !condition(h) {
				return false
			}
			s.waitingBytes -= h.size
			take(h)
			return true
		})
	}
}

// leaveWaiting lets go of the deliveries that wait and meet the condition.
func (s *scheduler) leaveWaiting(condition func(*held) bool) {
	if s.lease != nil && s.lease.sequencer != nil {
		s.lease.sequencer.leaveAll()
	}
	if s.limiter != nil {
		s.limiter.emptyBuckets(s.leave)
	}
	s.takeWaiting(condition, s.leave)
}
