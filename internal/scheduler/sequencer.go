package scheduler

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const maxSuccesses = 4096

var (
	errSameTicket    = errors.New("a copy with the same ticket has been handled")
	errUnknownTicket = errors.New("its ticket was given up, or the order store has lost it, so it goes on as a new message")
)

// sequencer gives each key's deliveries their turns, between the line and the slots. A healthy
// key costs only a map entry. Once a message of a key must wait in the broker, that message and
// all after it take tickets from the key's book. The scheduler's lock guards it.
//
// A ticket is in the store before its copy is in the broker, and a key's progress is in the store
// before the ack. Only a ticket that is known to have been handled is ever taken for a duplicate.
type sequencer struct {
	*Order
	scheduler *scheduler
	lease     atomic.Pointer[lease]

	keys    map[string]*keyState
	crowded map[*keyState]struct{} // those with deliveries in memory
	blocked map[*keyState]struct{} // those whose book is open
	// successes has the last unticketed calls. A crash could bring them back after their key is blocked.
	successes [maxSuccesses]success
	succeeded int

	// window is the most that the owner can have unacked.
	window   int
	unsaved  map[string]*keyState // by record name; nil for the window
	nextSave chan struct{}
	closed   []closedBook // in the order in which they can be forgotten
}

type success struct {
	key         string
	fingerprint uint64
}

type keyState struct {
	sequencer *sequencer
	key       string
	current   *held // has the turn
	// In memory, the ticketed come before the fresh.
	ticketed map[uint64]*held
	fresh    []*held

	book  *ticket.Book
	saved chan struct{} // closed once the store has the book as it is
	// Every copy that was waiting when the key last moved is due by expected. The lowest
	// ticket to have been seen since then is lowestSeen.
	expected   time.Time
	lowestSeen uint64
	// overdueSince is when a copy that was due after the first came before it.
	overdueSince time.Time
}

// place is a delivery's in its key's order.
type place struct {
	key    *keyState
	number uint64 // of its ticket, if it has one
	issued bool   // to this delivery, which came with none
	saved  chan struct{}
}

func newSequencer(s *scheduler, order *Order) *sequencer {
	return &sequencer{
		Order: order, scheduler: s, keys: map[string]*keyState{}, crowded: map[*keyState]struct{}{},
		blocked: map[*keyState]struct{}{}, unsaved: map[string]*keyState{}, nextSave: make(chan struct{}),
	}
}

func (q *sequencer) state(key string) *keyState {
	k := q.keys[key]
	if k == nil {
		k = &keyState{sequencer: q, key: key}
		q.keys[key] = k
	}
	return k
}

// admit reports whether a delivery may be called now. If not, it has been dealt with.
func (q *sequencer) admit(h *held) bool {
	if h.key != "" && h.place.key == nil {
		k := q.state(h.key)
		if h.place.key = k; k.current == nil && k.book == nil && h.Record.Ticket == "" {
			k.current = h
		} else {
			k.arrive(h)
			k.giveTurn()
			return false
		}
	}
	call := h.earlier
	// A ticket tells whether its message was handled. An earlier ack may only mean that a copy was made.
	if h.earlier = nil; call != nil && h.place.number > 0 && (call.running || call.failure == nil) {
		call = nil
	}
	return !q.scheduler.admitRedelivery(call, h)
}

func (k *keyState) arrive(h *held) {
	s := k.sequencer.scheduler
	switch number := k.numberOf(h); {
	case number > 0 && number < k.book.Next, number == 0 && h.earlier != nil && !h.earlier.running && h.earlier.failure == nil:
		s.setAside(h, func(d *Delivery) error {
			d.Resolve(delivery.Duplicate, errSameTicket)
			return nil
		})
	case number == 0:
		k.hold(h)
		if k.fresh = append(k.fresh, h); k.book.Open() && !k.isNear(k.book.Last+uint64(len(k.fresh))) {
			k.sendFreshAway()
		}
	default:
		k.noteOutOfTurn(h)
		if k.ticketed[number] != nil || number > k.book.Next && !k.isNear(number) {
			k.sendAway(h)
			return
		}
		k.hold(h)
		k.keepTicketed(h)
	}
}

func (k *keyState) keepTicketed(h *held) {
	if k.ticketed == nil {
		k.ticketed = map[uint64]*held{}
	}
	k.ticketed[h.place.number] = h
}

// numberOf returns zero for a delivery that counts as a new message.
func (k *keyState) numberOf(h *held) uint64 {
	b, t := k.book, ticket.Parse(h.Record.Ticket)
	switch {
	case b == nil:
	case !h.Redelivered:
		b.ForgetAcked()
	case t.Number == 0:
		t = b.Recall(h.Fingerprint)
		if h.place.issued = t.Number > 0; h.place.issued && !h.hasID {
			b.MayBeShared = true
			k.changed()
		}
	}
	if h.place.number = t.Number; b.Knows(t) && (t.Number >= b.Next || h.hasID || !b.MayBeShared) {
		return t.Number
	}
	if t.Number > 0 && !b.Knows(t) && h.Record.Replayed.IsZero() && !h.MovedBack {
		k.reportLost(errUnknownTicket)
	}
	h.place, h.Record.Ticket = place{key: k}, ""
	return 0
}

// hold keeps a delivery in memory, outside the line and the window.
func (k *keyState) hold(h *held) {
	s := k.sequencer.scheduler
	s.started[h], k.sequencer.crowded[k] = struct{}{}, struct{}{}
	s.markAwaitingAck(h, time.Now())
}

// giveTurn puts the key's next delivery at the front of the line, if it is here and none has the turn.
func (k *keyState) giveTurn() {
	q := k.sequencer
	switch {
	case k.current != nil:
	case k.book.Open():
		if k.current = k.ticketed[k.book.Next]; k.current != nil {
			delete(k.ticketed, k.book.Next)
			k.book.Parked = false
			q.scheduler.resume(k.current)
		}
	case len(k.fresh) > 0:
		k.current, k.fresh[0], k.fresh = k.fresh[0], nil, k.fresh[1:]
		q.scheduler.resume(k.current)
	}
	if len(k.fresh)+len(k.ticketed) == 0 {
		delete(q.crowded, k)
		if k.ticketed = nil; k.current == nil && k.book == nil && q.keys[k.key] == k {
			delete(q.keys, k.key)
		}
	}
}

// decided takes a delivery's fate, before that is carried out.
func (k *keyState) decided(h *held, err error) {
	waits := h.fate.copy
	switch {
	case waits != nil:
		k.beforeCopy(h, waits)
	case k.current == h && (err == nil || h.Resolved()):
		k.moveOn(h, h.fate.kind != delivery.Discarded)
	}
	h.place.saved = k.saved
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
	if k.moved(due); h.fate.err != nil {
		b.Error = header.Clip(h.fate.err.Error(), header.MaxHistoryText)
	}
	if c.keep == nil { // the copy may be back before it counts as stored
		k.current = nil
		if !k.isNear(b.Next) {
			k.sendAllAway()
		}
		k.giveTurn()
	}
}

// copied takes what became of a copy, which for one that was given up is known only now.
func (k *keyState) copied(h *held) {
	b, n := k.book, h.place.number
	switch kind := h.fate.kind; {
	case b == nil || n < b.Next:
	case kind != delivery.Parked && kind != delivery.Rejected:
		if due := time.Now().Add(h.fate.copy.wait.Delay); k.current == h { // it could not be parked yet
			k.moved(due)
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
	if !k.book.Open() {
		k.sequencer.bookClosed(k)
	}
	if len(k.ticketed) > 0 {
		if again := k.ticketed[k.book.Next-1]; again != nil { // it came while its twin had the turn
			delete(k.ticketed, k.book.Next-1)
			again.Record.Ticket = k.book.Ticket(again.place.number).String()
			k.sequencer.scheduler.unmarkAwaitingAck(again)
			k.arrive(again)
		}
	}
}

// moved notes when the first ticket's message can be expected.
func (k *keyState) moved(resume time.Time) {
	k.book.Resume, k.lowestSeen, k.overdueSince = resume, 0, time.Time{}
	if k.expected = k.book.LastDue; resume.After(k.expected) {
		k.expected = resume
	}
}

// issue gives a ticket to a delivery that has none. Those before it must have theirs.
func (k *keyState) issue(h *held) {
	q := k.sequencer
	if !k.book.Open() {
		k.openBook()
		q.blocked[k] = struct{}{}
	}
	h.place.number, h.place.issued = k.book.Issue(h.Fingerprint), true
	k.changed()
}

// openBook begins with tickets for the key's last successes, whose acks may not have arrived.
func (k *keyState) openBook() {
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
		b.Acked(b.Issue(fingerprint))
		b.Handled()
	}
	b.Since, b.Error = time.Now(), ""
	k.moved(b.Since)
}

// removed is the end of a delivery that had a place.
func (k *keyState) removed(h *held, acked bool) {
	if acked && h.place.issued && k.book != nil {
		k.book.Acked(h.place.number)
	}
	if k.current == h {
		k.current = nil
	}
	k.giveTurn()
}

// leaveAll lets go of the deliveries in memory, which are on their way back to the queue.
func (q *sequencer) leaveAll() {
	for k := range q.crowded {
		for _, h := range k.takeAll() {
			q.scheduler.leave(h)
		}
		k.giveTurn()
	}
}

func (k *keyState) reportLost(reason error) {
	outcome := delivery.Outcome{Kind: delivery.OrderLost, Err: fmt.Errorf("key %q: %w", k.key, reason), Started: time.Now()}
	go k.sequencer.scheduler.sub.Report(outcome)
}
