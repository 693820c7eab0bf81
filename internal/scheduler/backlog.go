package scheduler

import (
	"context"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// A delay queue sends its messages back slowly, and whether or not they are wanted yet. So those far
// behind their key's first wait in a backlog queue, from which the owner fetches them as the key moves.

const (
	maxBacklogsOfKey = 4
	// A key that has waited this long for a ticket which may be in a backlog has all of that sent back.
	searchBacklogAfter = 10 * time.Second
)

// Backlogger is a [Channel] whose work queue can have backlog queues.
type Backlogger interface {
	BacklogQueues() BacklogQueues
	// Release moves up to count messages from the front of a backlog queue to the work queue, and
	// returns their records. It returns fewer only if the queue is empty.
	Release(ctx context.Context, queue, count int) ([]delivery.Record, error)
}

// BacklogQueues describes those of one work queue, which are numbered from 1.
type BacklogQueues struct {
	Count int
	// Beyond is how far behind its key's first a message must be to wait in one.
	Beyond uint64
	// TTL is when the broker sends a message back unasked, so that none is stranded.
	TTL time.Duration
}

// backlogUse is the key that has a backlog queue.
type backlogUse struct {
	key       *keyState
	releasing bool
	// copying counts the deliveries whose copies may be on their way to it.
	copying, copies int
}

// backlogFor returns the queue in which a delivery is to wait, or zero if it is near or none fits.
func (k *keyState) backlogFor(h *held) int {
	q, b, n := k.sequencer, k.book, h.place.number
	if n < b.Next+q.backlogQueues.Beyond {
		return 0
	}
	slack := q.backlogQueues.Beyond / 4
	i := slices.IndexFunc(b.Backlogs, func(in ticket.Backlog) bool { return n >= in.Front && n+slack > in.To && n <= in.To+slack })
	for queue := 1; i < 0 && queue <= q.backlogQueues.Count && len(b.Backlogs) < maxBacklogsOfKey; queue++ {
		if q.backlogs[queue] == nil {
			q.backlogs[queue] = &backlogUse{key: k}
			i, b.Backlogs = len(b.Backlogs), append(b.Backlogs, ticket.Backlog{Queue: queue, From: n, Front: n - slack})
		}
	}
	if i < 0 {
		return 0
	}
	in := &b.Backlogs[i]
	in.From, in.To, in.Largest, in.Expires = min(in.From, n), max(in.To, n), max(in.Largest, h.size), time.Now().Add(q.backlogQueues.TTL)
	h.place.backlog = q.backlogs[in.Queue]
	h.place.backlog.copying++
	h.place.backlog.copies++
	return in.Queue
}

// toRelease is how many messages of a backlog should go to the work queue now.
func (k *keyState) toRelease(in ticket.Backlog) int {
	q, b := k.sequencer, k.book
	beyond := q.backlogQueues.Beyond
	isStuck := k.current == nil && time.Since(later(b.Resume, q.heldUp)) > searchBacklogAfter
	switch {
	case b.Parked, b.Next > in.To, time.Now().After(in.Expires),
		isStuck && (b.Next >= in.From || time.Now().After(k.lostAt())): // only a message that comes can show that the first is lost
		return int(beyond)
	case in.Front <= b.Next+beyond/2:
		return int(min(b.Next+beyond-in.Front, beyond))
	}
	return 0
}

// releaseBacklogs starts whatever release the key's progress calls for.
func (k *keyState) releaseBacklogs() {
	q := k.sequencer
	session := q.scheduler.session
	for _, in := range k.book.Backlogs {
		use := q.backlogs[in.Queue]
		if count := k.toRelease(in); count > 0 && !use.releasing && k.maySendAway() && session.isOrdered() {
			use.releasing = true
			go k.release(session, in.Queue, min(count, 1+maxBytesAhead/(in.Largest+1)), *use)
		}
	}
}

// release is called without the lock. After a failure, the next review of the lease tries again.
func (k *keyState) release(session *Session, queue, count int, before backlogUse) {
	q := k.sequencer
	records, err := session.channel.(Backlogger).Release(session.ctx, queue, count)
	if err != nil && session.ctx.Err() == nil {
		q.scheduler.sub.Log().Warn("cannot fetch a key's backlog; trying again", "key", k.key, "error", err)
	}
	q.scheduler.update(func() {
		use, b := q.backlogs[queue], k.book
		if use.releasing = false; err != nil || q.scheduler.sequencer != q {
			return
		}
		i := slices.IndexFunc(b.Backlogs, func(in ticket.Backlog) bool { return in.Queue == queue })
		for _, record := range records {
			if t := ticket.Parse(record.Ticket); record.OrderKey == k.key && b.Knows(t) {
				b.Backlogs[i].Front = t.Number + 1
			}
		}
		if len(records) < count && before.copying == 0 && use.copies == before.copies {
			b.Backlogs = slices.Delete(b.Backlogs, i, i+1)
			delete(q.backlogs, queue)
			b.LastDue, k.expected = later(b.LastDue, time.Now()), later(k.expected, time.Now())
		}
		if k.changed(); len(records) == count {
			k.releaseBacklogs()
		}
	})
}
