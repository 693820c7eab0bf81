package console

import (
	"net/http"
	"slices"
	"time"

	"github.com/millpond-go/millpond/deadletter"
)

const (
	pageSize           = 50
	maxGroupsShown     = 50
	maxOperationsShown = 3
)

// flow is the picture of one queue.
type flow struct {
	Counts counts
	// Queue is nil for the catch-all queue, and while the counts are unknown.
	Queue     *deadletter.QueueStatus
	Parked    int
	Selection selection
}

func newFlow(now counts, s selection) flow {
	f := flow{Counts: now, Selection: s}
	if queue, known := now.queue(s.Queue); known {
		f.Queue, f.Parked = &queue, queue.Parked()
	}
	return f
}

// InRungs is how many messages wait for a delay that has no tier.
func (f flow) InRungs() (n int) {
	for _, rung := range f.Queue.Rungs {
		n += rung.Messages
	}
	return n
}

// showFlow is a queue's counts alone, and so reads no message.
func (c *Console) showFlow(w http.ResponseWriter, r *http.Request, s selection) error {
	return c.show(w, page{template: "flow-page", Selection: s, refresh: idleRefresh, Content: newFlow(c.counts(r.Context()), s)})
}

// queuePage has a field for each of its sections, in the order of templates/queue.html.
type queuePage struct {
	Flow       flow
	Operations []operation
	Listing    listing
	Causes     causeTable
	Messages   messageTable
	// Actionable is false if the buttons would not do what the filter form shows.
	Actionable bool
}

type causeTable struct {
	Count  int
	Groups []*group
	Hidden int
}

type messageTable struct {
	Rows []row
	// First and Last are the places of Rows among the Listed ones. Page counts from 1.
	First, Last, Listed int
	Page, Pages         int
}

func (c *Console) showQueue(w http.ResponseWriter, r *http.Request, s selection) error {
	s = s.List()
	now := c.counts(r.Context()) // first, since a reading hides the messages that it holds
	q := queuePage{Flow: newFlow(now, s), Listing: c.list(r, s, now)}
	operations := c.operationsOn(s.Queue)
	q.Operations = operations[:min(len(operations), maxOperationsShown)]

	m := q.Listing.Snapshot.matching(s)
	shown := min(len(m.Groups), maxGroupsShown)
	q.Causes = causeTable{m.Count, m.Groups[:shown], len(m.Groups) - shown}
	q.Messages = paginate(m.Rows, s.page)
	_, mistyped := s.filter(time.Now())
	q.Actionable = !c.config.ReadOnly && mistyped == nil && m.Count > 0
	if !s.Waiting && !slices.ContainsFunc(operations, operation.Running) {
		q.Flow.reconcile(q.Listing, c.depthOf(now, s))
	}
	return c.show(w, page{template: "queue", Selection: s, refresh: refreshFor(q.Listing), Content: q})
}

// reconcile takes the number parked from the list where that is the better witness, so that the two agree.
func (f *flow) reconcile(l listing, d depth) {
	snap := l.Snapshot
	switch {
	case snap == nil:
		f.Parked = max(f.Parked, l.Found)
	case d.at.After(snap.At):
	case snap.Partial || f.Selection.Group("").Narrowed():
		f.Parked = max(f.Parked, snap.count)
	default:
		f.Parked += snap.count - d.messages
	}
}

func paginate(rows []row, page int) messageTable {
	pages := max(1, (len(rows)+pageSize-1)/pageSize)
	page = min(page, pages-1)
	start, end := page*pageSize, min((page+1)*pageSize, len(rows))
	return messageTable{Rows: rows[start:end], First: start + 1, Last: end, Listed: len(rows), Page: page + 1, Pages: pages}
}
