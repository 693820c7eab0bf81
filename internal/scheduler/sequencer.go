package scheduler

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
)

const maxSuccesses = 4096

var (
	errSameTicket = errors.New("a copy with the same ticket has been handled")
	errSecondCopy = errors.New("a copy with the same ticket is here too")
)

// sequencer gives each key's deliveries their turns, between the line and the slots. A healthy
// key costs only a map entry. Once a message of a key must wait in the broker, that message and
// all after it take tickets from the key's book. The scheduler's lock guards it.
//
// A ticket is in the store before its copy is in the broker, and a key's progress is in the store
// before the ack. A copy is taken for a duplicate only if its ticket has been handled, or another is in hand.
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

	backlogQueues BacklogQueues
	backlogs      map[int]*backlogQueue
	mayLackBooks  bool

	// window is the most that the owner can have unacked.
	window   int
	unsaved  map[string]*keyState // by record name; nil for the window
	nextSave chan struct{}
	closed   []closedBook // in the order in which they can be forgotten
	heldUp   time.Time    // when deliveries last could not start
}

type success struct {
	key         string
	fingerprint uint64
}

type keyState struct {
	sequencer *sequencer
	key       string
	current   *held // has the turn
	unacked   *held // the last to have had it, until its ack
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
	firstFailed  bool // and the key has not moved since
	parking      copyOrder
}

// place is a delivery's in its key's order.
type place struct {
	key    *keyState
	number uint64 // of its ticket, if it has one
	issued bool   // to this delivery, which came with none
	// Its copy and its ack wait for these, if they are set.
	saved, follows chan struct{}
	backlog        *backlogQueue // to which its copy goes
}

func newSequencer(s *scheduler, order *Order) *sequencer {
	return &sequencer{
		Order: order, scheduler: s, keys: map[string]*keyState{}, crowded: map[*keyState]struct{}{},
		blocked: map[*keyState]struct{}{}, backlogs: map[int]*backlogQueue{}, unsaved: map[string]*keyState{}, nextSave: make(chan struct{}),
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
		h.session.noteRepeat(h)
		k := q.state(h.key)
		if h.place.key = k; k.current == nil && k.book == nil && h.Record.Ticket == "" {
			k.current = h
		} else {
			k.arrive(h, k.numberOf(h))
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

// toPrepare puts the deliveries in the order of their turns, and leaves out those of keys that wait
// for a retry. A later duplicate that took the claim of its key's first would have that put off.
func (q *sequencer) toPrepare(batch []*held) []*held {
	batch = slices.DeleteFunc(slices.Clone(batch), func(h *held) bool {
		k := q.keys[h.key]
		return k != nil && k.book.Open() && k.awaitsRetry()
	})
	tickets := map[*held]uint64{}
	for _, h := range batch {
		if h.Record.Ticket != "" {
			tickets[h] = ticket.Parse(h.Record.Ticket).Number
		}
	}
	turn := func(h *held) uint64 { return cmp.Or(tickets[h], math.MaxUint64) }
	slices.SortStableFunc(batch, func(a, b *held) int { return cmp.Compare(turn(a), turn(b)) })
	return batch
}

// admitDiverted does not leave a delivery that needs a copy to wait in line, as its queue may drop it
// if it is returned a few more times. The earlier ones of its key take their places first.
func (s *scheduler) admitDiverted(h *held) {
	ofKey := func(other *held) bool { return h.key != "" && other.key == h.key && other.place.key == nil }
	if h.divert == nil || s.stopping() || slices.ContainsFunc(s.preparing, ofKey) { // prepareBatch comes back to it
		return
	}
	var taken []*held
	s.takeWaiting(func(other *held) bool {
		return other == h || ofKey(other) && (len(taken) == 0 || taken[len(taken)-1] != h)
	}, func(other *held) { taken = append(taken, other) })
	for _, next := range taken {
		switch {
		case !s.sequencer.admit(next) && !s.takeBack(next):
		case next.divert != nil:
			s.setAside(next, next.divert)
		default:
			s.enqueue(next, true)
		}
	}
}

func (k *keyState) arrive(h *held, number uint64) {
	s := k.sequencer.scheduler
	switch {
	case number > 0 && number < k.book.Next, number == 0 && k.book.Open() && h.earlier != nil && !h.earlier.running && h.earlier.failure == nil:
		s.setAside(h, asDuplicate(errSameTicket))
	case number == 0:
		k.hold(h)
		k.fresh = append(k.fresh, h)
		if isOpen := k.book.Open(); h.mustCopy() && (isOpen || k.current != nil) || isOpen && !k.isNear(k.book.Last+uint64(len(k.fresh))) {
			k.sendFreshAway()
		}
	default:
		k.leftBacklog(number)
		k.noteOutOfTurn(h)
		switch twin, isBehind := k.ticketed[number], number > k.book.Next; {
		case twin != nil && !twin.place.issued && !h.place.issued && (h.hasID || !k.book.MayBeShared): // or each lost connection could double the copies
			twin.earlier = nil // its earlier ack may have meant only that this copy was made
			s.setAside(h, asDuplicate(errSecondCopy))
		case twin != nil, isBehind && !k.isNear(number), h.mustCopy() && (isBehind || k.current != nil):
			k.sendAway(h)
		default:
			k.hold(h)
			k.keepTicketed(h)
		}
	}
}

func (k *keyState) keepTicketed(h *held) {
	if k.ticketed == nil {
		k.ticketed = map[uint64]*held{}
	}
	k.ticketed[h.place.number] = h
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
			k.book.Parked, k.book.Replay = false, cmp.Or(k.current.Record.Replayed, k.book.Replay)
			if time.Now().Before(k.book.Resume) { // an operator has woken it
				k.moved(time.Now())
			}
			q.scheduler.resume(k.current)
		}
	case len(k.fresh) > 0:
		k.current, k.fresh[0], k.fresh = k.fresh[0], nil, k.fresh[1:]
		q.scheduler.resume(k.current)
	}
	if len(k.fresh)+len(k.ticketed) == 0 {
		delete(q.crowded, k)
		if k.ticketed = nil; k.current == nil && k.unacked == nil && k.book == nil && q.keys[k.key] == k {
			delete(q.keys, k.key)
		}
	}
}

// removed is the end of a delivery that had a place.
func (k *keyState) removed(h *held, acked bool) {
	if acked && h.place.issued && k.book != nil {
		k.book.Acked(h.place.number)
	}
	if queue := h.place.backlog; queue != nil {
		queue.onTheirWay--
	}
	if k.current == h {
		k.current = nil
	}
	if k.unacked == h {
		k.unacked = nil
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
