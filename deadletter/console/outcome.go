package console

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/topology"
)

const (
	stallAfter = 3 * time.Second
	// clockSkew is how far a service's clock may be behind the console's.
	clockSkew           = time.Minute
	maxFailedAgainShown = 10
)

// outcome is the page of one operation.
type outcome struct {
	Operation operation
	// Repeated says that the visitor came by confirming it a second time.
	Repeated bool
	// Ahead is the operation that it waits for, and Stall says why else it is not moving.
	Ahead *operation
	Stall string
	// Listing is read after a replay, to find the messages that FailedAgain.
	Listing          *listing
	FailedAgain      []row
	FailedAgainCount int
}

func (c *Console) showOperation(w http.ResponseWriter, r *http.Request, s selection) error {
	o, err := c.operationIn(r, s)
	if err != nil {
		return err
	}
	out, refresh := outcome{Operation: o, Repeated: r.URL.Query().Has("repeated")}, busyRefresh
	switch {
	case o.Started.IsZero():
		for _, other := range c.operationsOn(s.Queue) {
			if other.Running() && other.ID != o.ID && o.waitsFor(other.request) && !other.Started.IsZero() {
				out.Ahead = &other
			}
		}
	case o.Running():
		if o.Err == nil && o.stalled() {
			out.Stall = c.explainStall(r.Context(), o)
		}
	case len(o.replayed.identities) > 0:
		out.Listing = new(c.list(r, s.All(), c.counts(r.Context())))
		for _, row := range out.Listing.Snapshot.matching(s.All()).Rows {
			if o.replayed.failedAgain(row) {
				if out.FailedAgainCount++; len(out.FailedAgain) < maxFailedAgainShown {
					out.FailedAgain = append(out.FailedAgain, row)
				}
			}
		}
		refresh = refreshFor(*out.Listing)
	default:
		refresh = idleRefresh
	}
	return c.show(w, page{template: "operation", Selection: s, refresh: refresh, Content: out})
}

func (c *Console) showOperations(w http.ResponseWriter, _ *http.Request, _ selection) error {
	return c.show(w, page{template: "operations", refresh: idleRefresh, Content: c.operationsOn("")})
}

// stalled allows for a slow rate, at which progress comes with each message.
func (o operation) stalled() bool {
	pause := stallAfter.Seconds()
	if o.Action.OnKey { // it waits for the key's first message to run
		pause *= 3
	}
	if o.Rate > 0 {
		pause += 1 / o.Rate
	}
	return time.Since(o.progressed).Seconds() > pause
}

func (c *Console) explainStall(ctx context.Context, o operation) string {
	now := c.counts(ctx)
	queue, _ := now.queue(o.Selection.Queue)
	if o.Selection.Waiting || o.Action.OnQueue {
		queue.DLQ = deadletter.Depth{} // it plays no part
	}
	switch waitsForTurn := o.Progress.Read == 0 && !o.Action.OnQueue; {
	case o.Action.Sends && c.client.PublishBlocked():
		return "the broker is short of memory or disk, and takes no messages until its alarm ends"
	case now.Err != nil:
		return now.Err.Error()
	case queue.DLQ.Unknown:
		return "the dead-letter queue is not answering, and may have no leader"
	case waitsForTurn && c.isReading(o.Selection):
		return "this console is reading the queue, and that goes first"
	case waitsForTurn && queue.DLQ.Consumers > 0:
		return "someone else is reading the queue"
	case o.Action.Sends && queue.Unknown:
		return "the work queue is not answering, and may have no leader"
	}
	return "it is waiting for the broker to answer"
}

// checkAfterFailure counts the messages that were dealt with and yet are still in place, as
// they are when a lost connection takes their acks with it.
func checkAfterFailure(ctx context.Context, source source, req request, progress deadletter.Progress, failure error) (interrupted bool, unremoved int) {
	refusals := []error{deadletter.ErrNoDestination, topology.ErrMissing, scheduler.ErrUnroutable, scheduler.ErrTooLarge, confirm.ErrRefused}
	interrupted = !slices.ContainsFunc(refusals, func(refusal error) bool { return errors.Is(failure, refusal) })
	if progress.Done == 0 {
		return interrupted, 0
	}
	left, err := source.Count(ctx, req.filter)
	if err != nil && !errors.Is(err, deadletter.ErrNotFound) {
		return true, 0
	}
	unremoved = max(0, progress.Done+left-req.Count)
	return interrupted || unremoved > 0, unremoved
}

// replayedSet knows the messages of a replay when they are parked again.
type replayedSet struct {
	identities []uint64 // sorted
	after      time.Time
}

func newReplayedSet(rows []row, asOf time.Time) replayedSet {
	set := replayedSet{after: later(asOf, time.Now().Add(-clockSkew))}
	for _, r := range rows {
		set.identities = append(set.identities, r.identity)
	}
	slices.Sort(set.identities)
	return set
}

func (set replayedSet) failedAgain(r row) bool {
	if !r.At.After(set.after) {
		return false
	}
	_, found := slices.BinarySearch(set.identities, r.identity)
	return found
}
