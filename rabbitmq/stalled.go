package rabbitmq

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/millpond-go/millpond/internal/link"
)

const (
	// Longer than the sender takes to free a connection that one stalled queue has blocked.
	tierStalledAfter = 15 * time.Second
	bypassFor        = time.Minute
)

var errTierStalled = errors.New("the tier does not answer")

// stalledTiers remembers the tiers that do not confirm, as when they have lost their leader.
// Their copies go down the ladder meanwhile.
type stalledTiers struct {
	link   *link.Link
	logger *slog.Logger
	until  sync.Map // name → time.Time
}

// try runs store unless the tier is bypassed, and reports whether the tier answered.
// Once a minute, one copy finds out whether it is back.
func (s *stalledTiers) try(ctx context.Context, tier string, store func(context.Context) error) (answered bool, err error) {
	until, bypassed := s.until.Load(tier)
	if bypassed && (time.Now().Before(until.(time.Time)) || !s.until.CompareAndSwap(tier, until, time.Now().Add(bypassFor))) {
		return false, nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(tierStalledAfter, func() {
		if !s.link.Alarmed() { // the ladder would be blocked too, and both copies would land
			cancel(errTierStalled)
		}
	}).Stop()

	if err = store(ctx); err == nil || !errors.Is(context.Cause(ctx), errTierStalled) {
		if bypassed {
			s.until.Delete(tier)
		}
		return true, err
	}
	if _, known := s.until.Swap(tier, time.Now().Add(bypassFor)); !known {
		s.logger.Error("a retry tier does not answer; using the ladder in its place", "tier", tier, "error", err)
	}
	return false, nil
}
