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
	// The keys have between this many and twice this many released and not yet handled.
	releasedAhead = 500
)

// Backlogger is a [Channel] whose work queue can have backlog queues.
type Backlogger interface {
	BacklogQueues() BacklogQueues
	// Release moves up to count messages from the front of a backlog queue to the work queue, and
	// returns their records. isEmpty says that it found no more, and that nobody else holds any.
	Release(ctx context.Context, queue, count int) (records []delivery.Record, isEmpty bool, err error)
}

// BacklogQueues describes those of one work queue, which are numbered from 1.
type BacklogQueues struct {
	Count int
	// Beyond is how far behind its key's first a message must be to wait in one.
	Beyond uint64
	// TTL is when the broker sends a message back unasked, so that none is stranded.
	TTL time.Duration
}

type backlogQueue struct {
	number    int
	keys      map[*keyState]struct{}
	releasing bool
	// copying counts the deliveries whose copies may be on their way to it, and copies all that have been.
	copying, copies int
	order           copyOrder
}

func (q *sequencer) backlogQueue(number int) *backlogQueue {
	if q.backlogs[number] == nil {
		q.backlogs[number] = &backlogQueue{number: number, keys: map[*keyState]struct{}{}}
	}
	return q.backlogs[number]
}

// backlogFor enters a delivery in one of its key's backlogs. It returns nil if it is near, or none fits.
func (k *keyState) backlogFor(h *held) *backlogQueue {
	q, b, n := k.sequencer, k.book, h.place.number
	beyond := q.backlogQueues.Beyond
	if !h.place.issued && !k.awaitsRetry() { // it may have just been released
		beyond = 2 * releasedAhead
	}
	if n < b.Next+beyond {
		return nil
	}
	i := slices.IndexFunc(b.Backlogs, func(in ticket.Backlog) bool { return n+maxDisorder > in.Tickets.Highest() && !in.Tickets.Has(n) })
	if i < 0 {
		queue := k.chooseBacklogQueue()
		if queue == nil {
			return nil
		}
		queue.keys[k] = struct{}{}
		i, b.Backlogs = len(b.Backlogs), append(b.Backlogs, ticket.Backlog{Queue: queue.number})
	}
	in := &b.Backlogs[i]
	in.Tickets, in.Largest, in.Expires = in.Tickets.With(n), max(in.Largest, h.size), time.Now().Add(q.backlogQueues.TTL)
	b.KeepUntil = in.Expires
	queue := q.backlogs[in.Queue]
	queue.copying++
	queue.copies++
	h.place.backlog = queue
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
		if len(queue.keys) == 0 {
			free = append(free, queue)
		}
		if _, isIn := queue.keys[k]; isIn {
			continue
		}
		for other := range queue.keys { // any one stands for all
			isAlike := (max(0, time.Until(other.book.Resume)) - wait).Abs() <= max(nearTurn, wait/8)
			if isAlike && (shared == nil || len(queue.keys) < len(shared.keys)) {
				shared = queue
			}
			break
		}
	}
	if len(free) > q.backlogQueues.Count/2 || len(free) > 0 && shared == nil {
		return free[0]
	}
	return shared
}

// awaitsRetry reports that the key's first has failed, and the key has not moved since.
func (k *keyState) awaitsRetry() bool { return k.firstFailed || time.Until(k.book.Resume) > nearResume }

// toRelease is how many messages should leave a backlog's queue now, for its key's sake.
func (k *keyState) toRelease(in ticket.Backlog) int {
	q, b, now := k.sequencer, k.book, time.Now()
	keys := 0
	for _, queue := range q.backlogs {
		keys += len(queue.keys)
	}
	ahead := max(q.backlogQueues.Beyond/2, uint64(min(releasedAhead/keys, int(nearTurn/2/(q.scheduler.pace.successTime+1)))))
	switch {
	case b.Parked, now.After(in.Expires):
		return 2 * releasedAhead
	case k.current == nil && now.After(k.lostAt()) && now.Sub(q.heldUp) > catchUpFor: // only one that comes can show that the first is lost
		return 1
	case in.Tickets.Lowest() >= b.Next+ahead || k.awaitsRetry() && in.Tickets.Lowest() > b.Next:
		return 0
	}
	return min(2*releasedAhead, max(int(ahead), in.Tickets.CountBelow(b.Next+2*ahead))*len(q.backlogs[in.Queue].keys))
}

// releaseBacklogs starts whatever release the key's progress calls for.
func (k *keyState) releaseBacklogs() {
	if len(k.book.Backlogs) == 0 {
		return
	}
	k.dropFromBacklogs(func(in ticket.Backlog) ticket.Numbers { return in.Tickets.Without(0, k.book.Next-1) })
	for _, in := range k.book.Backlogs {
		if queue := k.sequencer.backlogs[in.Queue]; !queue.releasing {
			k.sequencer.release(queue, min(k.toRelease(in), 1+maxBytesAhead/(in.Largest+1)))
		}
	}
}

func (k *keyState) dropFromBacklogs(left func(ticket.Backlog) ticket.Numbers) {
	b := k.book
	for i, in := range b.Backlogs {
		if b.Backlogs[i].Tickets = left(in); len(b.Backlogs[i].Tickets) == 0 {
			delete(k.sequencer.backlogs[in.Queue].keys, k)
		}
	}
	b.Backlogs = slices.DeleteFunc(b.Backlogs, func(in ticket.Backlog) bool { return len(in.Tickets) == 0 })
}

// reviewBacklogs tries again after a failure, and clears the second copies that a crash can leave.
func (q *sequencer) reviewBacklogs() {
	for _, queue := range q.backlogs {
		for k := range queue.keys {
			k.releaseBacklogs()
		}
		if len(queue.keys) == 0 && queue.copies > 0 && !queue.releasing {
			q.release(queue, int(q.backlogQueues.Beyond))
		}
	}
}

func (q *sequencer) release(queue *backlogQueue, count int) {
	s := q.scheduler
	session, before := s.session, *queue
	if count == 0 || session == nil || !session.isOrdered() || s.stopping() {
		return
	}
	queue.releasing = true
	go func() {
		records, isEmpty, err := session.channel.(Backlogger).Release(session.ctx, queue.number, count)
		if err != nil && session.ctx.Err() == nil {
			s.sub.Log().Warn("cannot release the messages that wait behind their keys' first; trying again", "error", err)
		}
		s.update(func() {
			if queue.releasing = false; err != nil || s.sequencer != q {
				return
			}
			q.released(queue, records, isEmpty && before.copying == 0 && queue.copies == before.copies)
			for k := range queue.keys {
				if queue.releasing || len(records) < count {
					break
				}
				k.releaseBacklogs()
			}
		})
	}()
}

// released takes the records of the messages that have left a queue, and whether it is now sure to be empty.
func (q *sequencer) released(queue *backlogQueue, records []delivery.Record, isEmpty bool) {
	drop := func(k *keyState, from, to uint64) {
		k.dropFromBacklogs(func(in ticket.Backlog) ticket.Numbers {
			if in.Queue != queue.number {
				return in.Tickets
			}
			if from <= k.book.Next && in.Tickets.Has(k.book.Next) {
				k.expected = later(k.expected, time.Now())
			}
			return in.Tickets.Without(from, to)
		})
		k.changed()
	}
	for _, record := range records {
		if k, t := q.keys[record.OrderKey], ticket.Parse(record.Ticket); k != nil && k.book.Knows(t) {
			drop(k, t.Number, t.Number)
		}
	}
	if isEmpty {
		for k := range queue.keys {
			drop(k, 0, k.book.Last)
		}
		queue.copies = 0
	}
}
