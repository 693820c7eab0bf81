package watch

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/millpond-go/millpond/deadletter"
)

// Counting waits for a queue's readers to leave. After this long the old count stands.
const busyTimeout = 300 * time.Millisecond

// recount returns status with new counts for the queues that it found, and probes no other.
func recount(ctx context.Context, client *deadletter.Client, status deadletter.Status) (deadletter.Status, error) {
	var errs []error
	count := func(ctx context.Context, depth *deadletter.Depth) error {
		if !depth.Exists {
			return nil
		}
		n, err := client.Foreign(depth.Name).Count(ctx, deadletter.Filter{})
		if err == nil {
			depth.Messages = n
		}
		return err
	}
	status.Queues = slices.Clone(status.Queues)
	for i := range status.Queues {
		queue := &status.Queues[i]
		queue.Tiers = slices.Clone(queue.Tiers)
		for j := range queue.Tiers {
			errs = append(errs, count(ctx, &queue.Tiers[j].Depth))
		}
		brief, cancel := context.WithTimeout(ctx, busyTimeout)
		if err := count(brief, &queue.DLQ); brief.Err() == nil {
			errs = append(errs, err)
		}
		cancel()
	}
	return status, errors.Join(errs...)
}
