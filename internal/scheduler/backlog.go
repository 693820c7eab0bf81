package scheduler

import (
	"context"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// The ladder sends copies back slowly, out of order, and whether or not they are wanted yet. So only
// a key's next few wait there. The rest wait in a backlog queue, which keeps their order, and from
// which the owner releases them as the key moves. Keys that are due at about the same time may share one.

const (
	maxBacklogsOfKey = 4
	// A new queue costs the broker more than it does for this many keys to share one.
	keysWorthAQueue = 8
)

// Backlogger is a [Channel] whose work queue can have backlog queues.
type Backlogger interface {
	// BacklogQueues does not block.
	BacklogQueues() BacklogQueues
	// KeepBacklog keeps a queue that an earlier owner has filled from expiring. It does not block.
	KeepBacklog(queue int)
	// Release moves up to count messages from the front of a backlog queue to the work queue, and
	// returns their records, even with an error. isEmpty says that none is left, and that nobody else holds any.
	Release(ctx context.Context, queue, count int) (records []delivery.Record, isEmpty bool, err error)
}

// BacklogQueues describes those of one work queue, which are numbered from 1.
type BacklogQueues struct {
	Count int
	// Bypassed says that no more may be sent to them for now.
	Bypassed bool
	// Beyond is how far behind its key's first a message must be to wait in one.
	Beyond uint64
	// TTL is when the broker sends a message back unasked, so that none is stranded.
	TTL time.Duration
}

type backlogQueue struct {
	number    int
	keys      map[*keyState]struct{}
	releasing bool
	// entered has the tickets sent to it during a release, which may have moved an earlier copy of one.
	entered map[keyTicket]bool
	used    bool // since it was last found empty
	largest int  // of the bodies since then
	order   copyOrder

	searched    time.Time // when a key last needed it read to its end
	onTheirWay  int       // copies
	emptyPasses int       // in a row, with none on its way
}

// isSearched keeps copies out of the queue, since only its end can show that a ticket is not there.
func (queue *backlogQueue) isSearched() bool { return time.Since(queue.searched) < searchAfter }

type keyTicket struct {
	key    *keyState
	number uint64
}

// adoptBacklogs begins a session with the backlog queues that the books name. If the store may
// have lost a book, any of them may hold its messages.
func (q *sequencer) adoptBacklogs(channel Backlogger) {
	q.backlogQueues = channel.BacklogQueues()
	for number := 1; number <= q.backlogQueues.Count; number++ {
		queue := q.backlogQueue(number)
		if queue.used = queue.used || q.mayLackBooks; len(queue.keys) > 0 {
			channel.KeepBacklog(number)
		}
	}
	q.mayLackBooks = false
}

func (q *sequencer) backlogQueue(number int) *backlogQueue {
	if q.backlogs[number] == nil {
		q.backlogs[number] = &backlogQueue{number: number, keys: map[*keyState]struct{}{}}
	}
	return q.backlogs[number]
}

func (q *sequencer) enterBacklog(k *keyState, in ticket.Backlog) *backlogQueue {
	queue := q.backlogQueue(in.Queue)
	queue.keys[k], queue.used, queue.largest = struct{}{}, true, max(queue.largest, in.Largest)
	return queue
}

// leftBacklog follows the arrival of a ticket, which may have expired or been woken.
func (k *keyState) leftBacklog(number uint64) {
	k.dropFromBacklogs(func(in ticket.Backlog) ticket.Numbers { return in.Tickets.Without(number, number) })
}

// mayBacklog is false of a message with a priority, which would overtake the others there.
func (q *sequencer) mayBacklog(h *held) bool {
	return q.backlogQueues.Count > 0 && !q.backlogQueues.Bypassed && !h.HasPriority
}

// backlogFor enters a delivery in one of its key's backlogs. It returns nil if it is near, or none fits.
func (k *keyState) backlogFor(h *held) *backlogQueue {
	q, b, n := k.sequencer, k.book, h.place.number
	beyond := q.backlogQueues.Beyond
	if !h.place.issued && !k.awaitsRetry() && k.untilTurn(n) <= 2*nearTurn { // it may have just been released
		beyond = 2 * releasedAhead
	}
	if n < b.Next+beyond || !q.mayBacklog(h) {
		return nil
	}
	i := slices.IndexFunc(b.Backlogs, func(in ticket.Backlog) bool {
		return n+maxDisorder > in.Tickets.Highest() && !q.backlogs[in.Queue].isSearched()
	})
	if i < 0 {
		queue := k.chooseBacklogQueue()
		if queue == nil {
			return nil
		}
		i, b.Backlogs = len(b.Backlogs), append(b.Backlogs, ticket.Backlog{Queue: queue.number})
	}
	in := &b.Backlogs[i]
	in.Tickets, in.Largest, in.Expires = in.Tickets.With(n), max(in.Largest, h.size), time.Now().Add(q.backlogQueues.TTL)
	b.KeepUntil = in.Expires
	queue := q.enterBacklog(k, *in)
	h.place.backlog, queue.onTheirWay, queue.emptyPasses = queue, queue.onTheirWay+1, 0
	if queue.releasing {
		queue.entered[keyTicket{k, n}] = true
	}
	return queue
}

// chooseBacklogQueue keeps half of them for keys that cannot share. To release one key's messages
// is to release those of the others that lie before them, which must then be copied again.
func (k *keyState) chooseBacklogQueue() *backlogQueue {
	q, wait := k.sequencer, max(0, time.Until(k.book.Resume))
	if len(k.book.Backlogs) >= maxBacklogsOfKey {
		return nil
	}
	var free []*backlogQueue
	var shared *backlogQueue
	for number := 1; number <= q.backlogQueues.Count; number++ {
		queue := q.backlogQueue(number)
		if _, isIn := queue.keys[k]; isIn || queue.isSearched() {
			continue
		}
		if len(queue.keys) == 0 {
			free = append(free, queue)
		}
		for other := range queue.keys { // any one stands for all
			isAlike := (max(0, time.Until(other.book.Resume)) - wait).Abs() <= max(nearTurn, wait/8)
			if isAlike && (shared == nil || len(queue.keys) < len(shared.keys)) {
				shared = queue
			}
			break
		}
	}
	if len(free) > 0 && (shared == nil || len(free) > q.backlogQueues.Count/2 && shared.isCrowded()) {
		return free[0]
	}
	return shared
}

func (queue *backlogQueue) isCrowded() bool {
	if len(queue.keys) >= keysWorthAQueue {
		return true
	}
	for k := range queue.keys {
		if k.book.Behind() > 2*releasedAhead {
			return true
		}
	}
	return false
}

// awaitsRetry reports that the key's first has failed, and the key has not moved since.
func (k *keyState) awaitsRetry() bool { return k.firstFailed || time.Until(k.book.Resume) > nearResume }
