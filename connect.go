package millpond

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
)

// Connect is [New] for a service that may start before its broker. It waits until ctx ends
// for a broker that cannot be reached, and fails at once on a bad config or login.
func Connect(ctx context.Context, config Config) (*Pond, error) {
	var unreachable error
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		pond, err := newUntil(ctx, config)
		switch {
		case err == nil:
			return pond, nil
		case ctx.Err() != nil:
		case !link.IsUnreachable(err):
			return nil, err
		default:
			if unreachable == nil {
				cmp.Or(config.Logger, slog.Default()).Warn("millpond: waiting for the broker", "error", err)
			}
			unreachable = err
		}
		if scheduler.Sleep(ctx, pause) != nil {
			return nil, fmt.Errorf("millpond: gave up waiting for the broker: %w", errors.Join(ctx.Err(), unreachable))
		}
	}
}

// newUntil closes a pond that comes after ctx has ended.
func newUntil(ctx context.Context, config Config) (*Pond, error) {
	type result struct {
		pond *Pond
		err  error
	}
	done := make(chan result)
	go func() {
		pond, err := New(config)
		select {
		case done <- result{pond, err}:
		case <-ctx.Done():
			if err == nil {
				_ = pond.Close()
			}
		}
	}()
	select {
	case r := <-done:
		return r.pond, r.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
