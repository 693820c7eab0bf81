package scheduler

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/millpond-go/millpond/health"
)

// Group is the subscriptions of one transport, which share a process's fate.
type Group struct {
	openCtx  context.Context
	gate     *isolationGate
	draining context.Context
	drain    context.CancelFunc

	mu         sync.Mutex
	schedulers map[*scheduler]struct{}
}

// NewGroup returns a group whose transport can store copies until openCtx ends.
func NewGroup(openCtx context.Context) *Group {
	g := &Group{openCtx: openCtx, gate: newIsolationGate(), schedulers: map[*scheduler]struct{}{}}
	g.draining, g.drain = context.WithCancel(context.Background())
	return g
}

// Drain stops every subscription and waits for it, as [Subscriber.Close] does. No more can start.
func (g *Group) Drain() {
	g.mu.Lock()
	g.drain()
	g.mu.Unlock()
	for _, s := range g.all() {
		<-s.closed
	}
}

// Draining reports whether Drain has been called.
func (g *Group) Draining() bool { return g.draining.Err() != nil }

func (g *Group) all() []*scheduler {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Keys(g.schedulers))
}

// Health returns the state of each subscription, in order of queue.
func (g *Group) Health() []health.Subscription { return healthOf(g.all()) }

func healthOf(schedulers []*scheduler) []health.Subscription {
	var all []health.Subscription
	for _, s := range schedulers {
		all = append(all, s.health())
	}
	slices.SortFunc(all, func(a, b health.Subscription) int {
		return cmp.Or(cmp.Compare(a.Queue, b.Queue), cmp.Compare(a.Handler, b.Handler))
	})
	return all
}

// CloseGrace is how long a cancelled handler has to return, and a channel to close.
const CloseGrace = 2 * time.Second

// lifetime is the stages of a subscription's closing. When fetchCtx ends, nothing new is started.
// When handlerCtx ends, the handlers' contexts are cancelled. When abandonCtx ends, they are left behind.
type lifetime struct {
	fetchCtx, handlerCtx, abandonCtx context.Context
	closing                          context.Context // the subscriber's, which fetchCtx follows a moment later
	release                          func()
	drained, closed                  chan struct{}
}

func newLifetime(ctx, closing context.Context, drainTimeout time.Duration) lifetime {
	fetchCtx, stopFetching := context.WithCancel(ctx)
	handlerCtx, cancelHandlers := context.WithCancel(context.WithoutCancel(ctx))
	abandonCtx, abandon := context.WithCancel(context.Background())
	unlink := context.AfterFunc(closing, stopFetching)
	context.AfterFunc(fetchCtx, func() {
		_ = Sleep(handlerCtx, drainTimeout)
		cancelHandlers()
		_ = Sleep(abandonCtx, CloseGrace)
		abandon()
	})
	return lifetime{
		fetchCtx: fetchCtx, handlerCtx: handlerCtx, abandonCtx: abandonCtx, closing: closing,
		drained: make(chan struct{}), closed: make(chan struct{}),
		release: func() {
			unlink()
			stopFetching()
			cancelHandlers()
			abandon()
		},
	}
}

func (l *lifetime) stopping() bool { return l.fetchCtx.Err() != nil || l.closing.Err() != nil }
