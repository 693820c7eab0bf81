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
	// Longer than the sender takes to free a connection that one silent queue has blocked.
	tierPatience = 15 * time.Second
	shunFor      = time.Minute
)

var errTierSilent = errors.New("the tier does not answer")

// silentTiers remembers the tiers that do not confirm, as when they have lost their leader.
// Their copies go down the ladder meanwhile.
type silentTiers struct {
	link   *link.Link
	logger *slog.Logger
	until  sync.Map // name → time.Time
}

// try runs store unless the tier is shunned, and reports whether the tier answered.
// Once a minute, one copy finds out whether it is back.
func (s *silentTiers) try(ctx context.Context, tier string, store func(context.Context) error) (answered bool, err error) {
	until, shunned := s.until.Load(tier)
	if shunned && (time.Now().Before(until.(time.Time)) || !s.until.CompareAndSwap(tier, until, time.Now().Add(shunFor))) {
		return false, nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(tierPatience, func() {
		if !s.link.Alarmed() { // the ladder would be blocked too, and both copies would land
			cancel(errTierSilent)
		}
	}).Stop()

	if err = store(ctx); err == nil || !errors.Is(context.Cause(ctx), errTierSilent) {
		if shunned {
			s.until.Delete(tier)
		}
		return true, err
	}
	if _, known := s.until.Swap(tier, time.Now().Add(shunFor)); !known {
		s.logger.Error("a retry tier does not answer; using the ladder in its place", "tier", tier, "error", err)
	}
	return false, nil
}
