package console

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/display"
	"github.com/millpond-go/millpond/topology"
)

// A confirmation names its messages if they were chosen one by one, or are this few.
const maxNamed = 5

// confirmation asks before an operation.
type confirmation struct {
	Action  *action
	Listing listing
	matches
	// AsOf is when the last of the messages was parked, or failed if they wait.
	AsOf  time.Time
	Named []row
	// Outputs is how many of them a handler returned.
	Outputs      int
	Destinations []destinationCount
	// Running are the queue's operations that go first, and Earlier is the last that was just like this one.
	Running []operation
	Earlier *operation
	// FailedAgain is how many of them this console has already replayed.
	FailedAgain int
}

type destinationCount struct {
	Count int
	Name  string // empty for the messages that have none
}

func (c *Console) confirm(w http.ResponseWriter, r *http.Request, s selection) error {
	// The list says what is mistyped, and is where to choose messages.
	if _, mistyped := s.filter(time.Now()); mistyped != nil || (r.URL.Query().Has("chosen") && len(s.Messages) == 0) {
		return redirect(w, s.Link(""))
	}
	q := confirmation{Action: actionOf(r)}
	operations := c.operationsOn(s.Queue)
	q.Earlier = lastLike(operations, q.Action, s)
	for _, o := range operations {
		if o.Running() && (request{Action: q.Action, Selection: s}).waitsFor(o.request) {
			q.Running = append(q.Running, o)
		}
	}
	if len(q.Running) == 0 {
		q.Listing = c.list(r, s, c.counts(r.Context()))
	}
	if q.Listing.Running || q.Listing.Snapshot == nil {
		q.Listing.Snapshot = nil
		return c.show(w, page{template: "confirm", Selection: s, refresh: busyRefresh, Content: q})
	}
	q.matches = q.Listing.Snapshot.matching(s)
	q.describe(s, operations)
	// No refresh: the count must hold still while someone decides.
	return c.show(w, page{template: "confirm", Selection: s, Content: q})
}

// lastLike is the latest operation that did the same to the same selection, or nil.
func lastLike(operations []operation, a *action, s selection) *operation {
	for _, o := range operations {
		if !o.Running() && o.Action == a && a.scope(o.Selection) == a.scope(s) {
			return &o
		}
	}
	return nil
}

func (q *confirmation) describe(s selection, operations []operation) {
	if len(s.Messages) > 0 || q.Count <= maxNamed {
		q.Named = q.Rows
	}
	counts := map[topology.Destination]int{}
	for _, g := range q.Groups {
		q.AsOf, q.Outputs = later(q.AsOf, g.Last), q.Outputs+g.outputs
		for to, n := range g.destinations {
			counts[to] += n
		}
	}
	if at := q.Listing.Snapshot.At; q.AsOf.After(at) && len(s.Messages) == 0 { // a clock that is ahead must not let later ones in
		q.AsOf = at
	}
	q.Destinations = rankDestinations(counts, q.Count)
	for _, r := range q.Rows {
		if !s.Waiting && slices.ContainsFunc(operations, func(o operation) bool { return o.replayed.failedAgain(r) }) {
			q.FailedAgain++
		}
	}
}

func rankDestinations(counts map[topology.Destination]int, total int) (ranked []destinationCount) {
	nowhere := counts[topology.Destination{}]
	delete(counts, topology.Destination{})
	largest := slices.SortedFunc(maps.Keys(counts), func(a, b topology.Destination) int {
		return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a.Exchange, b.Exchange), cmp.Compare(a.RoutingKey, b.RoutingKey))
	})
	rest := total - nowhere
	for _, to := range largest[:min(len(largest), maxDestinations)] {
		ranked, rest = append(ranked, destinationCount{counts[to], display.Destination(to)}), rest-counts[to]
	}
	ranked = append(ranked, destinationCount{rest, "other destinations"}, destinationCount{nowhere, ""})
	return slices.DeleteFunc(ranked, func(to destinationCount) bool { return to.Count == 0 })
}
