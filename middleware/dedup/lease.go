package dedup

import (
	"context"
	"fmt"
	"time"
)

// lease is one call's claim on a key. It costs a timer, and a goroutine only once the
// call has lasted until the first renewal.
type lease struct {
	*deduplicator
	key, owner string
	values     context.Context // the handler's, which store calls must outlast

	claimed time.Time // when the claim was sent; zero if it was not granted
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	ended   chan struct{}
}

func newLease(ctx context.Context, d *deduplicator, key, owner string) *lease {
	return &lease{deduplicator: d, key: key, owner: owner, values: ctx}
}

// A lease is renewed when a third of it has passed. Its handler is cancelled with a sixth
// left, which is the time it has to stop before another may start.
func (l *lease) renewAfter() time.Duration  { return l.Lease / 3 }
func (l *lease) cancelAfter() time.Duration { return l.Lease - l.Lease/6 }

func (l *lease) claim() (State, error) {
	ctx := l.leaseCalls.from(l.values)
	sent := time.Now()
	state, err := l.Store.Claim(ctx, l.key, l.owner, l.Lease)
	if err == nil {
		l.claimed = sent
	}
	return state, err
}

// start keeps the claim until commit or release, and returns the handler's context.
func (l *lease) start(ctx context.Context) context.Context {
	ctx, l.cancel = context.WithCancelCause(ctx)
	if !l.claimed.IsZero() {
		l.ended = make(chan struct{})
		l.timer = time.AfterFunc(min(l.renewAfter(), l.MaxHold)-time.Since(l.claimed), l.keep)
	}
	return ctx
}

// keep goes on trying after it has cancelled the handler, which may be slow to stop.
func (l *lease) keep() {
	expiry := time.AfterFunc(l.cancelAfter()-time.Since(l.claimed), func() {
		if l.WhenDown != FailOpen {
			l.cancel(fmt.Errorf("%w: the store did not renew it in time", ErrLeaseLost))
		}
	})
	defer expiry.Stop()
	for time.Since(l.claimed) < l.MaxHold {
		sent, pause := time.Now(), l.renewAfter()
		switch held, err := l.renew(); {
		case err != nil:
			pause = l.Lease / 30
		case held:
			expiry.Reset(l.cancelAfter() - time.Since(sent))
		default:
			l.cancel(ErrLeaseLost)
			return
		}
		select {
		case <-time.After(min(pause-time.Since(sent), l.MaxHold-time.Since(l.claimed))):
		case <-l.ended:
			return
		}
	}
	l.cancel(ErrMaxHold)
}

func (l *lease) renew() (bool, error) {
	ctx := l.leaseCalls.from(l.values)
	return l.Store.Renew(ctx, l.key, l.owner, l.Lease)
}

func (l *lease) commit() error {
	defer l.stop()
	ctx := l.lastCalls.from(l.values)
	return l.Store.Commit(ctx, l.key, l.Window)
}

func (l *lease) release() error {
	defer l.stop()
	ctx := l.lastCalls.from(l.values)
	return l.Store.Release(ctx, l.key, l.owner)
}

func (l *lease) stop() {
	l.cancel(nil)
	if l.timer != nil {
		l.timer.Stop()
		close(l.ended)
	}
}
