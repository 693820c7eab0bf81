package console

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/topology"
)

const maxGroupsShown = 50

// flow is the picture of one queue.
type flow struct {
	deadletter.QueueStatus
	Selection selection
	Job       *job
}

func (c *Console) flowOf(queue deadletter.QueueStatus) flow {
	return flow{queue, selection{Queue: queue.Name}, c.jobOf(queue.Name)}
}

func (c *Console) showOverview(w http.ResponseWriter, r *http.Request) error {
	status, err := c.status(r.Context())
	page := struct {
		Flows           []flow
		Delayed, Strays int
		CatchAll        selection
		Partial         bool
		SharedUnknown   []string
		Harm            *topology.PolicyError
		Err             error
	}{Partial: status.Partial, Harm: status.Harm, Err: err}
	if err == nil {
		for _, queue := range status.Queues {
			page.Flows = append(page.Flows, c.flowOf(queue))
		}
		for _, rung := range status.Ladder {
			page.Delayed += rung.Messages + rung.Held
		}
		for _, shared := range slices.Concat(status.Ladder, []deadletter.Depth{status.CatchAll}) {
			if shared.Unknown {
				page.SharedUnknown = append(page.SharedUnknown, shared.Name)
			}
		}
	}
	// Trouble first, but in an order that holds still while the counts move.
	slices.SortStableFunc(page.Flows, func(a, b flow) int { return cmp.Compare(min(b.Parked(), 1), min(a.Parked(), 1)) })
	if len(c.config.Queues) == 0 {
		page.Strays, page.CatchAll.Queue = status.CatchAll.Messages, c.client.CatchAll()
	}
	return c.show(w, "overview", selection{}, page)
}

// liveFlow has no flow for the catch-all queue, which has no work queue or tiers.
type liveFlow struct {
	Flow *flow
	Harm *topology.PolicyError
	Err  error
}

func (c *Console) liveFlow(ctx context.Context, s selection) liveFlow {
	status, err := c.status(ctx)
	if queue, found := find(status, s.Queue); found && err == nil {
		return liveFlow{Flow: new(c.flowOf(queue)), Harm: status.Harm}
	}
	return liveFlow{Err: err}
}

func (c *Console) showFlow(w http.ResponseWriter, r *http.Request, s selection) error {
	return c.show(w, "live-flow", s, struct{ Live liveFlow }{c.liveFlow(r.Context(), s)})
}

// tally is the groups of a look that a selection covers.
type tally struct {
	Groups []deadletter.Group
	Hidden int // groups left out of Groups
	Count  int
	// AsOf is when the last of them was parked. A reading may wait long for its turn, so
	// the time at which it was asked for would be too early.
	AsOf time.Time
}

func tallyOf(l *look, cause string) (t tally) {
	if l == nil {
		return t
	}
	for _, group := range l.Groups {
		if cause != "" && group.Key != cause {
			continue
		}
		t.Groups, t.Count = append(t.Groups, group), t.Count+group.Count
		if group.Last.After(t.AsOf) {
			t.AsOf = group.Last
		}
	}
	if t.AsOf.After(l.At) { // a clock that is ahead must not let later ones in
		t.AsOf = l.At
	}
	t.Hidden = max(0, len(t.Groups)-maxGroupsShown)
	t.Groups = t.Groups[:len(t.Groups)-t.Hidden]
	return t
}

func (c *Console) showQueue(w http.ResponseWriter, r *http.Request, s selection) error {
	live := c.liveFlow(r.Context(), s) // first, since a look hides the messages that it holds
	ctx, cancel := context.WithTimeout(r.Context(), lookPatience)
	defer cancel()
	listing := c.look(ctx, s) // mostly short, so it takes its turn before the summary
	summary := c.look(ctx, s.asSummary())
	return c.show(w, "queue", s, struct {
		Live             liveFlow
		Listing, Summary *look
		Tally            tally
	}{live, listing, summary, tallyOf(summary, "")})
}

func (c *Console) readAgain(w http.ResponseWriter, _ *http.Request, s selection) error {
	c.forget(s.Queue)
	return redirect(w, s.Link(""))
}

func (c *Console) confirm(w http.ResponseWriter, r *http.Request, s selection) error {
	page := struct {
		Action  action
		Summary *look
		Tally   tally
	}{action(r.URL.Query().Get("view")), &look{}, tally{Count: 1}}
	if s.Message == "" {
		ctx, cancel := context.WithTimeout(r.Context(), lookPatience)
		defer cancel()
		page.Summary = c.look(ctx, s.asSummary())
		page.Tally = tallyOf(page.Summary, s.Cause)
	}
	return c.show(w, "confirm", s, page)
}

func (c *Console) showJob(w http.ResponseWriter, _ *http.Request, s selection) error {
	j := c.jobOf(s.Queue)
	if j == nil {
		return refusal{http.StatusNotFound, "This console has run no replay or purge on that queue."}
	}
	return c.show(w, "job", s, j)
}
