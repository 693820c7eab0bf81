// Package watch shares deadletter's status among those who poll it.
package watch

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/millpond-go/millpond/deadletter"
)

const refreshTimeout = 30 * time.Second

// Watcher shares one status among all who ask. Set its fields before the first use.
type Watcher struct {
	Client *deadletter.Client
	Queues []string
	// MaxAge is how long an answer, or a failure, is used again.
	MaxAge time.Duration

	flight singleflight.Group

	// The flight owns the rest.
	status    deadletter.Status
	err       error
	refreshed time.Time
}

// Status returns by the time ctx ends. A refresh goes on, for the next caller.
func (w *Watcher) Status(ctx context.Context) (deadletter.Status, error) {
	select {
	case result := <-w.flight.DoChan("", w.refresh):
		return result.Val.(deadletter.Status), result.Err
	case <-ctx.Done():
		return deadletter.Status{}, fmt.Errorf("the broker has not answered: %w", ctx.Err())
	}
}

func (w *Watcher) refresh() (any, error) {
	if time.Since(w.refreshed) < w.MaxAge {
		return w.status, w.err
	}
	ctx, cancel := context.WithTimeout(context.Background(), refreshTimeout)
	defer cancel()
	status, err := w.Client.Status(ctx, w.Queues...)
	keepBusyCounts(status, w.status)
	w.status, w.err, w.refreshed = status, err, time.Now()
	return w.status, w.err
}

// keepBusyCounts stops a DLQ from seeming to empty while a reader has its messages in hand.
func keepBusyCounts(now, before deadletter.Status) {
	for i := range min(len(now.Queues), len(before.Queues)) {
		if dlq, old := &now.Queues[i].DLQ, before.Queues[i].DLQ; dlq.Consumers > 0 && dlq.Name == old.Name && now.Partial {
			dlq.Messages = max(dlq.Messages, old.Messages)
		}
	}
}
