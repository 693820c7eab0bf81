package chaos

import (
	"fmt"
	"slices"
	"sync"
)

// Ledger holds what happened to each job. It takes no figure from Millpond but the retry
// number of a call. Its zero value is empty, and it is safe for concurrent use.
type Ledger struct {
	mu       sync.Mutex
	entries  map[int]*entry
	progress Progress
	latest   map[Lane]Call
	freezes  []Freeze
}

type entry struct {
	Job
	confirmed                  bool
	calls                      []Call
	successes, parked, effects int
}

// Progress is a cheap view of a run that is under way.
type Progress struct {
	Confirmed, Calls int
	// SlowSuccesses counts the calls of slow jobs that have succeeded.
	SlowSuccesses int
	// InFlight counts the confirmed healthy jobs that no call has succeeded on yet.
	InFlight int
}

func (e *entry) inFlight() int {
	if e.confirmed && !e.Doomed && e.successes == 0 {
		return 1
	}
	return 0
}

func (l *Ledger) update(id int, change func(*entry)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.entries == nil {
		l.entries, l.latest = map[int]*entry{}, map[Lane]Call{}
	}
	if l.entries[id] == nil {
		l.entries[id] = &entry{}
	}
	e := l.entries[id]
	before := e.inFlight()
	change(e)
	l.progress.InFlight += e.inFlight() - before
}

// Sending records a job that is about to be published.
func (l *Ledger) Sending(job Job) { l.update(job.ID, func(e *entry) { e.Job = job }) }

// Confirmed records that Publish succeeded, so the job must end up handled or parked.
func (l *Ledger) Confirmed(id int) {
	l.update(id, func(e *entry) {
		if !e.confirmed {
			e.confirmed = true
			l.progress.Confirmed++
		}
	})
}

// Called records a worker's report.
func (l *Ledger) Called(call Call) {
	l.update(call.Job, func(e *entry) {
		e.calls = append(e.calls, call)
		l.progress.Calls++
		if call.Started.After(l.latest[e.Lane].Started) {
			l.latest[e.Lane] = call
		}
		if call.RetryDue.IsZero() {
			e.successes++
			if e.Slow {
				l.progress.SlowSuccesses++
			}
		}
	})
}

// Latest returns the call that was the last to start in a lane.
func (l *Ledger) Latest(lane Lane) Call {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.latest[lane]
}

// Parked records a copy of the job that was found in a dead-letter queue.
func (l *Ledger) Parked(id int) { l.update(id, func(e *entry) { e.parked++ }) }

// Effects records how many rows the job has committed to Postgres.
func (l *Ledger) Effects(id, rows int) { l.update(id, func(e *entry) { e.effects = rows }) }

// Progress returns the counts so far.
func (l *Ledger) Progress() Progress {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.progress
}

// History describes all that is known of a job.
func (l *Ledger) History(id int) (history string) {
	l.update(id, func(e *entry) { history = fmt.Sprintf("%+v", *e) })
	return history
}

// Summary is the verdict. Each list holds the IDs of the jobs that broke a promise.
type Summary struct {
	Confirmed, Handled, Parked, Calls int
	// Repeats counts successful calls past a job's first, which at-least-once delivery allows.
	Repeats int
	// OrderedCalls is how many calls were checked for their order.
	OrderedCalls int

	Lost, Early, HealthyParked, RepeatedEffects, OutOfOrder []int
}

// Summary judges what has been recorded so far.
func (l *Ledger) Summary() Summary {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := Summary{Confirmed: l.progress.Confirmed, Calls: l.progress.Calls}
	for id, e := range l.entries {
		switch {
		case !e.confirmed:
		case e.handled():
			s.Handled++
		case e.parked > 0:
			s.Parked++
		default:
			s.Lost = append(s.Lost, id)
		}
		s.Repeats += max(0, e.successes-1)
		if slices.ContainsFunc(e.calls, e.early) {
			s.Early = append(s.Early, id)
		}
		if e.parked > 0 && !e.Doomed {
			s.HealthyParked = append(s.HealthyParked, id)
		}
		// A row that a failed call left behind is one too many as well.
		if e.effects > min(1, e.successes) {
			s.RepeatedEffects = append(s.RepeatedEffects, id)
		}
	}
	for _, calls := range l.callsByKey() {
		s.OrderedCalls += len(calls)
		s.OutOfOrder = append(s.OutOfOrder, l.outOfOrder(calls)...)
	}
	return s
}

// handled takes only a committed row for proof under the inbox, where a call that
// succeeded may yet be rolled back.
func (e *entry) handled() bool {
	if e.Lane.Dedup == Inbox {
		return e.effects > 0
	}
	return e.successes > 0
}

// early reports whether call came before it was due. After a crash a copy may fail twice at
// one retry number, and either failure may be the one behind the next retry.
func (e *entry) early(call Call) bool {
	if call.Retry == 0 {
		return call.Started.Before(e.NotBefore)
	}
	return !slices.ContainsFunc(e.calls, func(cause Call) bool {
		return cause.Copy == call.Copy && cause.Retry == call.Retry-1 &&
			!cause.RetryDue.IsZero() && !call.Started.Before(cause.RetryDue)
	})
}

func (s Summary) String() string {
	return fmt.Sprintf(`confirmed         %d
handled           %d
parked            %d
lost              %d
early             %d
healthy parked    %d
handler calls     %d
repeats           %d
repeated effects  %d
ordered calls     %d
out of order      %d`,
		s.Confirmed, s.Handled, s.Parked, len(s.Lost), len(s.Early), len(s.HealthyParked), s.Calls, s.Repeats, len(s.RepeatedEffects),
		s.OrderedCalls, len(s.OutOfOrder))
}
