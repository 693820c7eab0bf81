package console

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/millpond-go/millpond/deadletter"
)

// tone is the CSS class that colours a state.
type tone string

const (
	bad     tone = "bad"
	warning tone = "wait"
	good    tone = "good"
)

// condition is something to say of a queue.
type condition struct {
	Label string
	Tone  tone
	holds func(deadletter.QueueStatus) bool
}

// conditions are in order of urgency.
var conditions = []condition{
	{"Work queue missing", bad, func(q deadletter.QueueStatus) bool { return !q.Exists }},
	{"Not answering", bad, func(q deadletter.QueueStatus) bool {
		return q.Unknown || q.DLQ.Unknown || q.Suspects.Unknown || q.WaitingUnknown()
	}},
	{"Retries cannot return", bad, func(q deadletter.QueueStatus) bool { return q.HeldBack() > 0 }},
	{"Paused", warning, func(q deadletter.QueueStatus) bool { return q.Paused }},
	{"No consumer", bad, func(q deadletter.QueueStatus) bool { return unattended(q) && q.Messages > 0 }},
	{"Messages parked", bad, func(q deadletter.QueueStatus) bool { return q.Parked() > 0 }},
	{"Crash suspected", warning, func(q deadletter.QueueStatus) bool { return q.Suspects.Messages > 0 }},
	{"Retrying", warning, func(q deadletter.QueueStatus) bool { return q.Waiting() > 0 }},
	{"No consumer", warning, func(q deadletter.QueueStatus) bool { return unattended(q) && q.Messages == 0 }},
	// A reader hides the messages that it holds.
	{"Being read", warning, func(q deadletter.QueueStatus) bool { return q.DLQ.Consumers > 0 && q.Parked() == 0 }},
}

func unattended(q deadletter.QueueStatus) bool {
	return q.Exists && !q.Unknown && !q.Paused && q.Consumers == 0
}

// queueRow is one line of the overview.
type queueRow struct {
	deadletter.QueueStatus
	Selection  selection
	Conditions []condition

	rank int // of its first condition
}

func newQueueRow(queue deadletter.QueueStatus) queueRow {
	row := queueRow{QueueStatus: queue, Selection: selection{Queue: queue.Name}, rank: len(conditions)}
	for rank, c := range conditions {
		if c.holds(queue) {
			row.Conditions, row.rank = append(row.Conditions, c), min(row.rank, rank)
		}
	}
	if len(row.Conditions) == 0 {
		row.Conditions = []condition{{Label: "OK", Tone: good}}
	}
	return row
}

type overview struct {
	Counts        counts
	Rows, Foreign []queueRow
	InTrouble     int
	Delayed       int
	Strays        int
	CatchAll      selection
	SharedUnknown []string
}

func (c *Console) showOverview(w http.ResponseWriter, r *http.Request, _ selection) error {
	o := overview{Counts: c.counts(r.Context())}
	for _, queue := range o.Counts.Queues {
		row := newQueueRow(queue)
		if o.Rows = append(o.Rows, row); slices.ContainsFunc(row.Conditions, func(c condition) bool { return c.Tone == bad }) {
			o.InTrouble++
		}
	}
	for _, queue := range o.Counts.foreign {
		o.Foreign = append(o.Foreign, queueRow{QueueStatus: queue, Selection: selection{Queue: queue.Name}})
	}
	// By kind of trouble and then by name, which holds still while the counts move.
	slices.SortStableFunc(o.Rows, func(a, b queueRow) int { return cmp.Compare(a.rank, b.rank) })
	for _, shared := range slices.Concat(o.Counts.Ladder, []deadletter.Depth{o.Counts.CatchAll}) {
		if shared.Unknown {
			o.SharedUnknown = append(o.SharedUnknown, shared.Name)
		}
	}
	for _, rung := range o.Counts.Ladder {
		o.Delayed += rung.Messages + rung.Held
	}
	if len(c.config.Queues) == 0 {
		o.Strays, o.CatchAll.Queue = o.Counts.CatchAll.Messages, c.client.CatchAll()
	}
	return c.show(w, page{template: "overview", refresh: idleRefresh, Content: o})
}
