package console

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/deadletter"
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
	// AsOf is when the last of the messages was parked.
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
	q := confirmation{Action: actions[r.URL.Query().Get("view")], Listing: c.list(r, s, c.counts(r.Context()))}
	q.matches = q.Listing.Snapshot.matching(s)
	operations := c.operationsOn(s.Queue)
	for _, o := range operations {
		if o.Running() {
			q.Running = append(q.Running, o)
		} else if q.Earlier == nil && o.Action == q.Action && o.Selection.key() == s.key() {
			q.Earlier = &o
		}
	}
	if q.Listing.Running || q.Listing.Snapshot == nil || len(q.Running) > 0 {
		q.Listing.Snapshot = nil
		return c.show(w, page{template: "confirm", Selection: s, refresh: busyRefresh, Content: q})
	}
	q.describe(s, operations)
	// No refresh: the count must hold still while someone decides.
	return c.show(w, page{template: "confirm", Selection: s, Content: q})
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
		if slices.ContainsFunc(operations, func(o operation) bool { return o.replayed.failedAgain(r) }) {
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

// request is what a confirmation's form sends.
type request struct {
	// ID is the same whenever the same question is answered, in whichever tab.
	ID        string
	Action    *action
	Selection selection
	Count     int
	Rate      float64 // zero for full speed

	filter deadletter.Filter
	asOf   time.Time
}

// parseRequest holds an operation to what was counted: the same span of time, no more messages, and none parked since.
func parseRequest(r *http.Request, s selection) (request, error) {
	req := request{Action: actions[r.URL.Query().Get("view")], Selection: s}
	bad := func(field, want string) (request, error) {
		return req, refusal{http.StatusBadRequest, fmt.Sprintf("The %s is %q; it must be %s.", field, r.PostFormValue(field), want)}
	}
	var err error
	if req.Count, err = strconv.Atoi(r.PostFormValue("count")); err != nil || req.Count < 1 {
		return bad("count", "a whole number from 1")
	}
	var counted time.Time
	for field, t := range map[string]*time.Time{"asof": &req.asOf, "counted": &counted} {
		if *t, err = time.Parse(time.RFC3339Nano, r.PostFormValue(field)); err != nil {
			return bad(field, "a time in RFC 3339")
		}
	}
	if req.filter, err = s.filter(counted); err != nil {
		return req, refusal{http.StatusBadRequest, err.Error() + "."}
	}
	req.filter = req.filter.Confirmed(req.Count, req.asOf)
	if req.Action.Sends && r.PostFormValue("full-speed") == "" {
		if req.Rate, err = strconv.ParseFloat(r.PostFormValue("rate"), 64); err != nil || !(req.Rate > 0) || math.IsInf(req.Rate, 0) {
			return bad("rate", "a number of messages per second, above 0")
		}
	}
	// With the earlier operation in it, asking again after that one has ended is a new question.
	question := []string{req.Action.Name, s.key(), strconv.Itoa(req.Count), r.PostFormValue("asof"), r.PostFormValue("earlier")}
	req.ID = fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(question, "\x00"))))
	return req, nil
}
