package chaos

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Freeze is a time at which a worker had been stopped, and stayed so until it lost its queues.
type Freeze struct {
	Worker int
	At     time.Time
}

// Froze records a freeze. Others may overtake the calls that were running, which nothing can stop.
func (l *Ledger) Froze(freeze Freeze) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.freezes = append(l.freezes, freeze)
}

func (l *Ledger) wasFrozen(call Call) bool {
	return slices.ContainsFunc(l.freezes, func(f Freeze) bool {
		return f.Worker == call.Worker && call.Started.Before(f.At) && call.Ended.After(f.At)
	})
}

type orderedCall struct {
	Call
	place int
}

// callsByKey has each key's calls in the order in which they started.
func (l *Ledger) callsByKey() map[string][]orderedCall {
	keys := map[string][]orderedCall{}
	for _, e := range l.entries {
		if e.Key != "" {
			for _, call := range e.calls {
				keys[e.Key] = append(keys[e.Key], orderedCall{call, e.Place})
			}
		}
	}
	for _, calls := range keys {
		slices.SortFunc(calls, func(a, b orderedCall) int { return a.Started.Compare(b.Started) })
	}
	return keys
}

// outOfOrder takes a key's calls, failed ones too, and returns the jobs with a call that
//   - began before a call of the job before it had succeeded and ended;
//   - began while another call of the key ran, unless that one was frozen; or
//   - went back to an earlier job, unless the key then ran all the later ones again, in order.
func (l *Ledger) outOfOrder(calls []orderedCall) (jobs []int) {
	succeeded := map[int]time.Time{0: {}} // when each place first did
	var busyUntil time.Time
	var last, wentBack orderedCall
	furthest := 0
	for _, call := range calls {
		if ended, ok := succeeded[call.place-1]; !ok || call.Started.Before(ended) || call.Started.Before(busyUntil) {
			jobs = append(jobs, call.Job)
		}
		if call.place < last.place {
			wentBack = call
		} else if call.place > last.place+1 && last.place < furthest {
			jobs = append(jobs, wentBack.Job)
		}
		if ended, ok := succeeded[call.place]; call.RetryDue.IsZero() && (!ok || call.Ended.Before(ended)) {
			succeeded[call.place] = call.Ended
		}
		if call.Ended.After(busyUntil) && !l.wasFrozen(call.Call) {
			busyUntil = call.Ended
		}
		last, furthest = call, max(furthest, call.place)
	}
	if last.place < furthest {
		jobs = append(jobs, wentBack.Job)
	}
	slices.Sort(jobs)
	return slices.Compact(jobs)
}

// KeyHistory describes the calls of a job and of its neighbours in its key.
func (l *Ledger) KeyHistory(id int) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	job := l.entries[id].Job
	var history strings.Builder
	fmt.Fprintf(&history, "place %d of key %s in %s", job.Place, job.Key, job.Lane.Queue())
	for _, call := range l.callsByKey()[job.Key] {
		if max(call.place-job.Place, job.Place-call.place) <= 3 {
			fmt.Fprintf(&history, "\n%s for %s: place %d, copy %.8s, retry %d, worker %d, succeeded %t, frozen %t",
				call.Started.Format("15:04:05.000000"), call.Ended.Sub(call.Started).Round(time.Millisecond),
				call.place, call.Copy, call.Retry, call.Worker, call.RetryDue.IsZero(), l.wasFrozen(call.Call))
		}
	}
	return history.String()
}
