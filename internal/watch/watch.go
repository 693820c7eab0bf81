// Package watch makes deadletter's status cheap enough to poll.
package watch

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/topology"
)

const (
	refreshTimeout = 30 * time.Second
	firstSurveyGap = 15 * time.Second
)

// Watcher shares one status among all who ask. Set its fields before the first use.
type Watcher struct {
	Client *deadletter.Client
	Queues []string
	// MaxAge is how long an answer, or a failure, is used again.
	MaxAge time.Duration
	// MaxSurveyGap matters where there is no management API. A survey then guesses at names,
	// and the broker logs each miss, so surveys grow this rare and recounts fill the gaps.
	MaxSurveyGap time.Duration

	flight singleflight.Group

	// The flight owns the rest.
	status              deadletter.Status
	err                 error
	refreshed, surveyed time.Time
	surveyGap           time.Duration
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
	var status deadletter.Status
	recounts := w.err == nil && w.status.Partial && time.Since(w.surveyed) < w.surveyGap
	if recounts {
		status, w.err = recount(ctx, w.Client, w.status)
	}
	if !recounts || errors.Is(w.err, topology.ErrMissing) {
		status, w.err = w.Client.Status(ctx, w.Queues...)
		w.surveyed, w.surveyGap = time.Now(), min(max(2*w.surveyGap, firstSurveyGap), w.MaxSurveyGap)
		keepBusyCounts(status, w.status)
	}
	w.status, w.refreshed = status, time.Now()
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
