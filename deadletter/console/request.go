package console

import (
	"crypto/sha256"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/deadletter"
)

// request is what a confirmation's form sends.
type request struct {
	// ID is the same whenever the same question is answered, in whichever tab.
	ID        string
	Action    *action
	Selection selection
	Count     int
	Rate      float64 // zero for full speed

	filter     deadletter.Filter
	asOf       time.Time
	correction *messageEdit
	key        deadletter.BlockedKey
}

// parseRequest holds an operation to what was counted: the same span of time, no more messages, and none parked since.
func parseRequest(r *http.Request, s selection) (request, error) {
	req := request{Action: actionOf(r), Selection: s}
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
	if req.Action == replay && r.PostFormValue("full-speed") == "" {
		if req.Rate, err = strconv.ParseFloat(r.PostFormValue("rate"), 64); err != nil || !(req.Rate > 0) || math.IsInf(req.Rate, 0) {
			return bad("rate", "a number of messages per second, above 0")
		}
	}
	req.ID = requestID(req.Action, s, strconv.Itoa(req.Count), r.PostFormValue("asof"), r.PostFormValue("earlier"))
	return req, nil
}

// waitsFor reports whether r must come after an earlier request on its queue. A pause never waits for a slow replay.
func (r request) waitsFor(earlier request) bool {
	if r.Action.OnQueue || earlier.Action.OnQueue {
		return r.Action.OnQueue == earlier.Action.OnQueue
	}
	return r.Action.OnKey || earlier.Action.OnKey || r.Selection.Waiting == earlier.Selection.Waiting
}

// requestID digests a question. Its details must name the earlier operation that was like it,
// so that asking again once that has ended is a new question.
func requestID(a *action, s selection, details ...string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(append(details, a.Name, a.scope(s)), "\x00"))))
}
