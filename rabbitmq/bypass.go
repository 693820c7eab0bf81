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
	stalledAfter = 15 * time.Second
	bypassFor    = time.Minute
)

var errStalled = errors.New("the queue does not answer")

// bypasses remembers the places to wait that the broker refuses to declare, or that do not
// confirm, as when they have lost their leader. A place is a tier, or all of a work queue's
// own rungs or backlog queues. Its copies wait elsewhere meanwhile.
type bypasses struct {
	link   *link.Link
	logger *slog.Logger
	until  sync.Map // place → time.Time
}

// try runs store unless the place is bypassed, and reports whether the copy needs no other place.
// Once a minute, one copy finds out whether the place is back.
func (b *bypasses) try(ctx context.Context, place string, store func(context.Context) error) (done bool, err error) {
	until, bypassed := b.until.Load(place)
	if bypassed && (time.Now().Before(until.(time.Time)) || !b.until.CompareAndSwap(place, until, time.Now().Add(bypassFor))) {
		return false, nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(stalledAfter, func() {
		if !b.link.Alarmed() { // every place would be blocked, and both copies would land
			cancel(errStalled)
		}
	}).Stop()

	err = store(ctx)
	if err != nil && errors.Is(context.Cause(ctx), errStalled) {
		err = errors.Join(errStalled, err)
	}
	if _, refused := errors.AsType[refusedDeclare](err); refused || errors.Is(err, errStalled) {
		b.begin(place, err)
		return false, nil
	}
	if bypassed {
		b.until.Delete(place)
	}
	return true, err
}

func (b *bypasses) begin(place string, why error) {
	if _, known := b.until.Swap(place, time.Now().Add(bypassFor)); !known {
		b.logger.Warn("cannot use a place for waiting messages; they wait in the ladder instead", "place", place, "error", why)
	}
}

func (b *bypasses) has(place string) bool {
	until, bypassed := b.until.Load(place)
	return bypassed && time.Now().Before(until.(time.Time))
}
