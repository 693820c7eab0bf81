package deadletter

import (
	"context"
	"encoding/json"
	"iter"
	"time"

	"github.com/millpond-go/millpond/internal/archive"
)

// Waiting is the messages that wait to return to one work queue: its retries, snoozes and put-offs.
// A delayed publish has yet to reach a queue, and is not among them.
//
// Its methods stream, in no dependable order. Each message that they read and leave waiting is
// replaced by a copy with the same due time, so a crash may leave both but never neither. They
// take one reader at a time, and fail with [ErrPartial] if another process does not finish soon.
// With [Filter.Limit] they read little more than they return.
//
// [Filter.Since] and [Filter.Until] bound the time of the last failure. A waiting message names no handler.
// Without the management API, the messages that [Status.Partial] describes are not seen.
type Waiting struct {
	store  waitingStore
	source *Source
}

// Waiting returns the messages that wait to return to a work queue.
func (c *Client) Waiting(queue string) *Waiting {
	return newWaiting(waitingStore{client: c, queue: queue})
}

func newWaiting(store waitingStore) *Waiting {
	return &Waiting{store: store, source: &Source{client: store.client, owner: store.queue, store: store}}
}

// WaitingMessage is a message that waits. Its Reason is its last error, and Parked is zero.
// Its ID stays the same from one retry to the next.
type WaitingMessage struct {
	Message
	// Due is when it returns to its queue.
	Due time.Time
}

// asWaiting takes a message from [waitingStore.read].
func asWaiting(m Message) WaitingMessage {
	due := m.Parked
	m.Parked = time.Time{}
	return WaitingMessage{Message: m, Due: due}
}

// MarshalJSON writes the message as [Message.MarshalJSON] does, with the field "due" added.
func (m WaitingMessage) MarshalJSON() ([]byte, error) {
	line, err := m.line()
	if err != nil {
		return nil, err
	}
	return json.Marshal(struct {
		archive.Line
		Due time.Time `json:"due,omitzero"`
	}{line, m.Due.UTC()})
}

// List yields the matching messages, and then any error. A slow loop delays no message.
func (w *Waiting) List(ctx context.Context, filter Filter) iter.Seq2[WaitingMessage, error] {
	return func(yield func(WaitingMessage, error) bool) {
		for m, err := range w.source.List(ctx, filter) {
			if !yield(asWaiting(m), err) {
				return
			}
		}
	}
}

// Get returns the first message with an ID or UUID, or an error that matches [ErrNotFound].
func (w *Waiting) Get(ctx context.Context, id string) (WaitingMessage, error) {
	m, err := w.source.Get(ctx, id)
	return asWaiting(m), err
}

// Groups is [Source.Groups] by the last error. A group's First and Last are due times.
func (w *Waiting) Groups(ctx context.Context, filter Filter) ([]Group, error) {
	return w.source.Groups(ctx, filter)
}

// Count returns how many messages match. With no filter it reads none of the queue's tiers and rungs.
func (w *Waiting) Count(ctx context.Context, filter Filter) (int, error) {
	if !filter.SelectsAll() || filter.Limit < 0 {
		return w.source.Count(ctx, filter)
	}
	n, err := w.store.count(ctx)
	if filter.Limit > 0 {
		n = min(n, filter.Limit)
	}
	return n, err
}

// WaitingOptions adjusts [Waiting.Wake], [Waiting.Park] and [Waiting.Purge].
type WaitingOptions = PurgeOptions

// Purge deletes the matching messages for good. One that has a place in its key's order gives it up.
func (w *Waiting) Purge(ctx context.Context, filter Filter, options WaitingOptions) (Progress, error) {
	return w.source.Purge(ctx, filter, options)
}
