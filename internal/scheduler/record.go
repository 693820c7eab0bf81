package scheduler

import (
	"maps"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/cancellation"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const bounceWindow = 2 * time.Second

// Resume returns the record that a delivery from queue goes on with. A message from
// another queue, or one that was parked and moved back, starts afresh.
func Resume(queue string, lookup func(name string) string) Source {
	if owner := lookup(header.Queue); owner == "" {
		return Source{Record: delivery.Record{Queue: queue, Schedule: cancellation.Parse(lookup(header.Schedule)).String()}}
	} else if owner != queue {
		return Source{Record: delivery.Record{Queue: queue}}
	}
	r := delivery.ReadRecord(lookup)
	if !r.Parked.IsZero() {
		return Source{Record: delivery.Record{Queue: queue, Schedule: r.Schedule, OrderKey: r.OrderKey, Ticket: r.Ticket}, MovedBack: true, Bounced: time.Since(r.Parked).Abs() < bounceWindow}
	}
	return Source{Record: r}
}

// WithFailure returns the record with one more failure in it.
func WithFailure(r delivery.Record, err error) delivery.Record {
	now := time.Now().UTC().Truncate(time.Millisecond)
	if r.FirstFailed.IsZero() {
		r.FirstFailed = now
	}
	r.LastFailed = now
	kept := r.History[max(0, len(r.History)-header.MaxHistory+1):]
	r.History = append(kept[:len(kept):len(kept)], delivery.Failure{At: now, Error: header.Clip(err.Error(), header.MaxHistoryText)})
	r.PutOffs, r.Suspicions = 0, 0 // the handler ran, and the process survived it
	return r
}

// WithRecord writes record into msg's metadata and returns msg.
func WithRecord(msg *message.Message, record delivery.Record) *message.Message {
	maps.Copy(msg.Metadata, record.Headers())
	return msg
}
