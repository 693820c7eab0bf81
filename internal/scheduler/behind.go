package scheduler

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// A message that is not its key's first waits in the broker until its turn is expected. Copies
// return a little out of order, so one whose turn is near waits in memory.
const (
	nearResume = 250 * time.Millisecond
	nearTurn   = time.Second
	// minPace is as close together as copies are sent down the ladder, which takes several hops for each.
	minPace = time.Millisecond

	// In memory it waits long only behind running calls, and while it keeps no other key out of the window.
	shortHold = time.Second
	longHold  = 5 * time.Minute
	// Copies that come scrambled, as from a replay, are kept for this long after their key last moved.
	// Were they sent away again, each would be absent when its turn came.
	gapHold = time.Minute
)

const parkedBehind = "parked behind an earlier message of its key, which failed with: "

// pace errs on the short side: a copy that is early waits again, and one that is late stalls its key.
func (q *sequencer) pace() time.Duration { return max(minPace, q.scheduler.pace.quickCall) }

// untilResume grows while the first is overdue, so that the others come back less and less often.
// It grows slowly, since the key may have to wait for each of them in turn.
func (k *keyState) untilResume() time.Duration {
	if k.overdueSince.IsZero() {
		return max(0, time.Until(k.book.Resume))
	}
	return min(time.Since(k.overdueSince)/4, max(time.Second, time.Until(k.lostAt())))
}

// lostAt is when a first that has yet to come is overdue by LostAfter.
func (k *keyState) lostAt() time.Time { return k.expected.Add(k.sequencer.LostAfter) }

func (k *keyState) untilTurn(number uint64) time.Duration {
	before := float64(number) - float64(k.book.Next)
	return time.Duration(min(max(0, before)*float64(k.sequencer.pace()), float64(span.Day)))
}

// longestGuess bounds how long a wrong pace can stall the key. With no backlog queue to wait in, the
// bound grows, so that a message far behind is copied only a few times.
func (k *keyState) longestGuess(h *held) time.Duration {
	if k.sequencer.mayBacklog(h) {
		return nearTurn
	}
	return max(nearTurn, time.Since(k.book.Since)/4, time.Duration(k.book.Behind())*minPace)
}

// isNear reports whether the message with this number, which it may not have yet, should wait in memory.
func (k *keyState) isNear(number uint64) bool {
	s, b := k.sequencer.scheduler, k.book
	maxMissing := maxAwaitingAck
	if s.Prefetch > 0 { // each that fills such a window costs a new consumer
		maxMissing = min(maxMissing, 16*s.Prefetch)
	}
	switch {
	case b.Parked || number-b.Next >= uint64(len(k.ticketed)+maxMissing):
		return false
	case k.current != nil:
		return true
	case s.awaitingAck >= maxAwaitingAck || s.Consumer != Replaceable && s.isWindowFull(): // the first could not come
		return false
	case number > b.Last && (k.firstFailed || time.Since(b.Resume) > nearResume): // the first may be behind a backlog
		return false
	}
	return k.isMoving() && k.untilTurn(number) < nearTurn
}

// isMoving reports whether the key's first is about to come, or has not been missed for long.
func (k *keyState) isMoving() bool {
	return time.Until(k.book.Resume) < nearResume && time.Since(k.book.Resume) < min(gapHold, k.sequencer.LostAfter/2)
}

// noteOutOfTurn gives up on the key's first message once a copy that was due long after it has
// come through the same queue. The clock alone could not tell a lost message from a backlog.
func (k *keyState) noteOutOfTurn(h *held) {
	b, number := k.book, h.place.number
	if h.Record.Replayed.After(b.Replay) || h.MovedBack { // the first may be on its way
		b.Parked = false
		if k.current == nil && time.Now().After(b.Resume) {
			k.moved(time.Now())
		}
		k.changed()
	}
	if k.see(number); k.overdueSince.IsZero() && k.current == nil && h.Record.Due.After(b.Resume) && time.Now().After(b.Resume) {
		k.overdueSince = time.Now()
	}
	switch due := h.Record.Due; {
	case number == b.Next || k.current != nil || k.unacked != nil || b.Parked || due.Before(k.lostAt()) || due.After(time.Now()):
	case slices.ContainsFunc(b.Backlogs, func(in ticket.Backlog) bool { return in.Tickets.Has(b.Next) }):
	case b.Next <= b.LastParked: // the replay has left it out
		b.Parked = true
		k.changed()
	default:
		for number := range k.ticketed {
			k.see(number)
		}
		for _, in := range b.Backlogs {
			k.see(in.Tickets.Lowest())
		}
		k.reportLost(fmt.Errorf("it goes on without its first message, which is more than %s overdue", span.Format(k.sequencer.LostAfter)))
		k.giveUp(b.Next, k.lowestSeen-1)
	}
}

func (k *keyState) see(number uint64) {
	if number > k.book.Next && (k.lowestSeen == 0 || number < k.lowestSeen) {
		k.lowestSeen = number
	}
}

// sendAway has a ticketed delivery wait in the broker, or parks it behind its key's first.
func (k *keyState) sendAway(h *held) {
	q, b := k.sequencer, k.book
	if h.place.number > b.Next { // it was not running, and if it is to blame it will show that in its turn
		h.Record.Suspicions = 0
	}
	k.see(h.place.number)
	q.scheduler.pace.passed++
	var earlier <-chan struct{}
	var decide func(*Delivery) error
	if b.Parked {
		reason := fmt.Errorf("%s%s", parkedBehind, b.Error)
		earlier, decide = k.parking.add(h), func(d *Delivery) error {
			d.Record.Reason = reason.Error()
			defer func() { d.failure = nil }() // it is not this message's, and must not count against its redelivery
			return d.failUnder(q.Park, reason)
		}
	} else {
		delay := (k.untilResume() + min(k.untilTurn(h.place.number), k.longestGuess(h))).Truncate(100 * time.Millisecond) // which saves a rung
		wait := Wait{Delay: min(max(delay, 10*time.Millisecond), span.Max)}
		// A way down the ladder may take longer to declare than a connection lasts, and a second copy is in no hurry.
		if twin := k.ticketed[h.place.number]; h.mustCopy() || twin != nil && twin != h {
			wait = ShortWait()
		} else if queue := k.backlogFor(h); queue != nil { // with a later due time it would count as early once it had expired
			earlier, wait = queue.order.add(h), Wait{Delay: min(wait.Delay, q.backlogQueues.TTL), Backlog: queue.number}
		}
		decide = func(d *Delivery) error { return d.Delay(delivery.Blocked, nil, wait, d.Record) }
	}
	q.scheduler.setAside(h, func(d *Delivery) error {
		if earlier != nil {
			<-earlier
		}
		return decide(d)
	})
}

// maySendAway is false once a delivery may be returning unticketed, which must not be overtaken.
func (k *keyState) maySendAway() bool {
	s := k.sequencer.scheduler
	return s.session != nil && !s.stopping()
}

func (k *keyState) sendFreshAway() {
	fresh := k.fresh
	if !k.maySendAway() || len(fresh) == 0 {
		return
	}
	k.issueToAll()
	for _, h := range fresh {
		delete(k.ticketed, h.place.number)
		k.sendAway(h)
	}
}

func (k *keyState) sendAllAway() {
	if !k.maySendAway() {
		return
	}
	for _, number := range slices.Sorted(maps.Keys(k.ticketed)) {
		if k.current != nil || number != k.book.Next {
			k.sendAway(k.ticketed[number])
			delete(k.ticketed, number)
		}
	}
	k.sendFreshAway()
}

func (k *keyState) takeAll() []*held {
	all := slices.AppendSeq(k.fresh, maps.Values(k.ticketed))
	k.fresh, k.ticketed = nil, nil
	return all
}

// sendOverdueAway keeps the deliveries in memory from holding up other keys, or outlasting the consumer timeout.
func (q *sequencer) sendOverdueAway() {
	s := q.scheduler
	clogged := s.isWindowFull() && s.busy < s.Concurrency && s.mayStart()
	for k := range q.crowded {
		limit := longHold
		isQuick := k.current != nil && k.book.Open() && time.Since(k.book.Resume) < nearResume && time.Duration(len(k.ticketed)+len(k.fresh))*s.pace.successTime < shortHold
		if clogged && !isQuick || k.current == nil && (k.book == nil || !k.isMoving()) {
			limit = shortHold
		}
		if k.heldFor(limit) {
			k.sendAllAway()
			k.giveTurn()
		}
	}
}

func (k *keyState) heldFor(limit time.Duration) bool {
	for _, h := range k.ticketed {
		if time.Since(h.awaitingAck) >= limit {
			return true
		}
	}
	return len(k.fresh) > 0 && time.Since(k.fresh[0].awaitingAck) >= limit
}
