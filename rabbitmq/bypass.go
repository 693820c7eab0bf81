package rabbitmq

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
)

const (
	// Longer than the sender takes to free a connection that one stalled queue has blocked.
	stalledAfter = 15 * time.Second
	bypassFor    = time.Minute
)

var errStalled = errors.New("the queue does not answer")

type storeFunc func(context.Context, outgoing) error

// bypasses remembers the places to wait that the broker refuses to declare, or that do not
// confirm, as when they have lost their leader. A place is a tier, or all of a work queue's
// own rungs or backlog queues. Its copies wait elsewhere meanwhile.
type bypasses struct {
	link   *link.Link
	logger *slog.Logger
	until  sync.Map // place → time.Time
}

// try stores a copy unless its place is bypassed, and reports whether the copy needs no other place.
// Once a minute, one copy finds out whether the place is back.
func (b *bypasses) try(ctx context.Context, place string, out outgoing, store storeFunc) (done bool, err error) {
	until, bypassed := b.until.Load(place)
	if bypassed && (time.Now().Before(until.(time.Time)) || !b.until.CompareAndSwap(place, until, time.Now().Add(bypassFor))) {
		return false, nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	// Declaring has its own time limit, since a copy that is given up once sent may land beside the next.
	stop := b.cancelIfStalled(ctx, cancel)
	_, err = out.declare(ctx, time.Time{})
	stop()
	refused := isRefusal(err)
	if err == nil {
		stop, next := b.cancelIfStalled(ctx, cancel), out.onConfirmed
		out.onConfirmed = func() {
			if stop(); next != nil {
				next()
			}
		}
		err = store(ctx, out)
		stop()
	}

	switch {
	case err != nil && errors.Is(context.Cause(ctx), errStalled):
		b.begin(place, errors.Join(errStalled, err))
	case refused:
		b.begin(place, err)
	default:
		if bypassed && err == nil {
			b.until.Delete(place)
		}
		return true, err
	}
	return false, nil
}

// cancelIfStalled counts only the time since the last alarm, which blocks every place alike.
func (b *bypasses) cancelIfStalled(ctx context.Context, cancel context.CancelCauseFunc) (stop func()) {
	var stopped atomic.Bool
	timer := time.AfterFunc(time.Second, func() {
		for quiet := time.Second; quiet < stalledAfter; quiet += time.Second {
			if scheduler.Sleep(ctx, time.Second) != nil || stopped.Load() {
				return
			}
			if b.link.Alarmed() {
				quiet = 0
			}
		}
		cancel(errStalled)
	})
	return func() {
		stopped.Store(true)
		timer.Stop()
	}
}

// isRefusal includes an internal error, which is how the broker reports a quorum queue that failed to start.
func isRefusal(err error) bool {
	return link.HasCode(err, amqp091.AccessRefused) || link.HasCode(err, amqp091.PreconditionFailed) || link.HasCode(err, amqp091.InternalError)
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
