package scheduler

import (
	"cmp"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
)

// These move messages from the backlog queues to the work queue, a little ahead of their turns.

const (
	// The keys have between this many and twice this many released and not yet handled.
	releasedAhead = 500
	// A queue is searched once a key's first has failed to come out of it for this long.
	searchAfter = 5 * time.Second
	// A broker in trouble can call a queue empty that is not, and nobody looks again for tickets that were struck off.
	passesToStrikeOff = 15
)

// toRelease is how many messages should leave a backlog's queue now, for its key's sake.
func (k *keyState) toRelease(in ticket.Backlog) int {
	q, b, now := k.sequencer, k.book, time.Now()
	keys := 0
	for _, queue := range q.backlogs {
		keys += len(queue.keys)
	}
	ahead := max(q.backlogQueues.Beyond/2, uint64(min(releasedAhead/keys, int(nearTurn/2/cmp.Or(q.scheduler.pace.successTime, nearTurn)))))
	switch {
	case k.wantsAll(in):
		return 2 * releasedAhead
	case k.current == nil && !in.Tickets.Has(b.Next) && now.After(k.lostAt()) && now.Sub(q.heldUp) > catchUpFor: // only one that comes can show that the first is lost
		return 1
	case in.Tickets.Lowest() >= b.Next+ahead || k.awaitsRetry() && in.Tickets.Lowest() > b.Next:
		return 0
	}
	return min(2*releasedAhead, max(int(ahead), in.Tickets.CountBelow(b.Next+2*ahead))*len(q.backlogs[in.Queue].keys))
}

func (k *keyState) wantsAll(in ticket.Backlog) bool {
	return k.book.Parked || time.Now().After(in.Expires)
}

// releaseBacklogs starts whatever release the key's progress calls for.
func (k *keyState) releaseBacklogs() {
	if len(k.book.Backlogs) == 0 {
		return
	}
	k.dropFromBacklogs(func(in ticket.Backlog) ticket.Numbers { return in.Tickets.Without(0, k.book.Next-1) })
	for _, in := range k.book.Backlogs {
		queue := k.sequencer.backlogs[in.Queue]
		if k.wantsAll(in) || k.current == nil && in.Tickets.Has(k.book.Next) && time.Since(k.book.Resume) > searchAfter {
			queue.searched = time.Now()
		}
		if !queue.releasing {
			k.sequencer.release(queue, k.toRelease(in))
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

// reviewBacklogs tries again after a failure.
func (q *sequencer) reviewBacklogs() {
	if session := q.scheduler.session; session != nil && session.isOrdered() && len(q.backlogs) > 0 {
		q.backlogQueues = session.channel.(Backlogger).BacklogQueues()
	}
	for _, queue := range q.backlogs {
		q.releaseWanted(queue)
	}
}

// releaseWanted also empties a queue that no key claims, as a crash or a lost book can leave messages there.
func (q *sequencer) releaseWanted(queue *backlogQueue) {
	for k := range queue.keys {
		if queue.releasing {
			return
		}
		k.releaseBacklogs()
	}
	if len(queue.keys) == 0 && queue.used && !queue.releasing {
		q.release(queue, int(q.backlogQueues.Beyond))
	}
}

func (q *sequencer) release(queue *backlogQueue, count int) {
	s := q.scheduler
	session := s.session
	if count == 0 || session == nil || !session.isOrdered() || s.stopping() {
		return
	}
	count = min(count, 1+maxBytesAhead/(queue.largest+1))
	queue.releasing, queue.entered = true, map[keyTicket]bool{}
	go func() {
		records, isEmpty, err := session.channel.(Backlogger).Release(session.ctx, queue.number, count)
		if err != nil && session.ctx.Err() == nil {
			s.sub.Log().Warn("cannot release the messages that wait behind their keys' first; trying again", "error", err)
		}
		s.update(func() {
			if queue.releasing = false; s.sequencer != q {
				return
			}
			for _, record := range records {
				if k, t := q.keys[record.OrderKey], ticket.Parse(record.Ticket); k != nil && k.book.Knows(t) && !queue.entered[keyTicket{k, t.Number}] {
					k.released(queue, t.Number, t.Number)
				}
			}
			if isEmpty && err == nil && queue.onTheirWay == 0 {
				queue.foundEmpty()
			} else {
				queue.emptyPasses = 0
			}
			if len(records) > 0 && err == nil {
				q.releaseWanted(queue)
			}
		})
	}()
}

// foundEmpty strikes off the tickets that the books still place in the queue, once enough passes agree.
func (queue *backlogQueue) foundEmpty() {
	if queue.emptyPasses++; queue.emptyPasses >= passesToStrikeOff {
		for k := range queue.keys {
			k.released(queue, 0, k.book.Last)
		}
	}
	if len(queue.keys) == 0 {
		queue.used, queue.largest = false, 0
	}
}

// released takes tickets that are no longer in a queue.
func (k *keyState) released(queue *backlogQueue, from, to uint64) {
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
