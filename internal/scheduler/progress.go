package scheduler

import (
	"fmt"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// These enter in a key's book what becomes of its deliveries.

// decided takes a delivery's fate before that is carried out, and returns how its call counts.
func (k *keyState) decided(h *held, err error) error {
	hasTurn := k.current == h
	switch waits := h.fate.copy; {
	case waits != nil && h.session != k.sequencer.scheduler.session: // its redelivery may be here already, with no ticket
		h.fate = fate{}
		return ErrInterrupted
	case waits != nil:
		k.beforeCopy(h, waits)
	case hasTurn && (err == nil || h.Resolved()):
		k.follow(h)
		k.moveOn(h, h.fate.kind != delivery.Discarded)
	}
	h.place.saved = k.saved
	return err
}

// follow keeps a key's acks in order where no ticket does. Or else a crash could repeat a message
// and not the one after it.
func (k *keyState) follow(h *held) {
	if before := k.unacked; before != nil && h.place.number == 0 {
		h.place.follows = before.whenEnded()
	}
	k.unacked = h
}

func (k *keyState) beforeCopy(h *held, c *pendingCopy) {
	hasTurn := k.current == h
	if h.place.number == 0 || k.book == nil {
		k.issue(h)
	}
	b := k.book
	c.record.OrderKey, c.record.Ticket = k.key, b.Ticket(h.place.number).String()
	due := time.Now().Add(c.wait.Delay)
	latest := due
	if c.keep == nil && c.wait.Delay == 0 { // a suspect, which returns when it is fetched
		latest = due.Add(time.Hour)
	}
	if latest.After(b.LastDue) {
		b.LastDue = latest
	}
	k.changed()
	if !hasTurn {
		return
	}
	if h.place.number == b.Next { // unless an operator has given it up meanwhile
		k.unacked = h
		if k.moved(due); h.fate.err != nil {
			b.Error = header.Clip(h.fate.err.Error(), header.MaxHistoryText)
		}
	}
	if c.keep == nil { // the copy may be back before it counts as stored
		k.current, k.firstFailed = nil, true
		if !k.isNear(b.Next) {
			k.sendAllAway()
		}
		k.giveTurn()
	}
}

// copied takes what became of a copy, which for one that was given up is known only now.
func (k *keyState) copied(h *held) {
	b, n := k.book, h.place.number
	if b != nil && b.Uncopied.Has(n) {
		b.Uncopied = b.Uncopied.Without(n, n)
		k.changed()
	}
	switch kind := h.fate.kind; {
	case b == nil || n < b.Next:
	case kind != delivery.Parked && kind != delivery.Rejected:
		due := time.Now().Add(h.fate.copy.wait.Delay)
		if due.Sub(b.LastDue) > time.Second { // the store or the broker has held it up
			b.LastDue = due
			k.changed()
		}
		if k.current == h { // it could not be parked yet
			k.moved(due)
		} else if n == b.Next {
			k.expected = later(k.expected, due)
		}
	case k.sequencer.Continue:
		k.giveUp(n, n)
	case n == b.Next:
		b.LastParked, b.Parked = max(b.LastParked, n), true
		k.changed()
		k.sendAllAway()
	case n > b.LastParked:
		b.LastParked = n
		k.changed()
	}
	h.place.saved = k.saved
}

// moveOn ends the turn of a message that will not come back.
func (k *keyState) moveOn(h *held, handled bool) {
	q, n := k.sequencer, h.place.number
	switch k.current = nil; {
	case n == 0:
		q.successes[q.succeeded%maxSuccesses] = success{k.key, h.Fingerprint}
		q.succeeded++
	case n != k.book.Next: // an operator has given it up meanwhile
	case handled:
		k.book.Handled()
		k.progressed()
	default:
		k.giveUp(n, n)
	}
	k.giveTurn()
}

func (k *keyState) giveUp(from, to uint64) {
	next := k.book.Next
	if k.book.GiveUp(from, to); k.book.Next == next {
		k.changed()
		return
	}
	k.progressed()
}

// progressed follows a change of the book's first ticket.
func (k *keyState) progressed() {
	k.moved(time.Now())
	k.changed()
	k.releaseBacklogs()
	if !k.book.Open() {
		k.sequencer.bookClosed(k)
	}
	if twin := k.ticketed[k.book.Next-1]; twin != nil { // it came while the other had the turn
		delete(k.ticketed, k.book.Next-1)
		k.sequencer.scheduler.unmarkAwaitingAck(twin)
		k.arrive(twin, k.checkNumber(twin))
	}
}

// moved notes when the first ticket's message can be expected.
func (k *keyState) moved(resume time.Time) {
	k.book.Resume, k.lowestSeen, k.overdueSince, k.firstFailed = resume, 0, time.Time{}, false
	if k.expected = k.book.LastDue; resume.After(k.expected) {
		k.expected = resume
	}
}

// issue gives a ticket to a delivery that has none. Those before it must have theirs.
func (k *keyState) issue(h *held) {
	q := k.sequencer
	if !k.book.Open() {
		k.openBook(h)
		q.blocked[k] = struct{}{}
	}
	if h.Redelivered { // with a ticket it runs, even if it was handled
		h.session.repeating[k.key] = struct{}{}
	}
	h.place.number, h.place.issued = k.book.Issue(h.Fingerprint), true
	k.changed()
}

// openBook begins with tickets for the key's last successes, whose acks may not have arrived.
// If first is a repeat of one, those after it get none, since they must be repeated too.
func (k *keyState) openBook(first *held) {
	q := k.sequencer
	if k.book == nil {
		k.book = ticket.NewBook()
	}
	b := k.book
	var fingerprints []uint64
	for i := q.succeeded - 1; i >= max(0, q.succeeded-maxSuccesses) && len(fingerprints) < ticket.MaxAcksInDoubt; i-- {
		if last := &q.successes[i%maxSuccesses]; last.key == k.key {
			fingerprints, last.key = append(fingerprints, last.fingerprint), ""
		}
	}
	for _, fingerprint := range slices.Backward(fingerprints) {
		if first.Redelivered && fingerprint == first.Fingerprint {
			break
		}
		b.Acked(b.Issue(fingerprint))
		b.Handled()
	}
	b.Since, b.Error = time.Now(), ""
	k.moved(b.Since)
}

func (k *keyState) reportLost(reason error) {
	outcome := delivery.Outcome{Kind: delivery.OrderLost, Err: fmt.Errorf("key %q: %w", k.key, reason), Started: time.Now()}
	go k.sequencer.scheduler.sub.Report(outcome)
}
