package rabbitmq

import (
	"context"
	"sync"
	"time"

	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/middleware/delivery"
)

type pauseState int

const (
	pauseUnknown pauseState = iota // which holds a subscription as a pause does
	notPaused
	paused
)

// pauseWatch is whether one subscription's queue is paused.
type pauseWatch struct {
	queue  *workQueue
	marker string
	stock  bool
	wake   chan struct{}
	stop   context.CancelFunc

	mu        sync.Mutex
	state     pauseState
	since     time.Time
	changed   chan struct{} // closed at the next change of state
	setPaused func(bool)
}

// run looks for the marker only with a reason, since the broker counts a miss as an unroutable
// message. With no answer, the state stays as it is.
func (w *pauseWatch) run(ctx context.Context) {
	c := w.queue.client
	for {
		var again <-chan time.Time
		switch exists, err := c.hasMarker(w.marker); {
		case ctx.Err() != nil:
			return
		case err != nil:
			c.config.Logger.Warn("cannot tell whether a queue is paused; trying again", "queue", w.queue.name, "error", err)
			again = time.After(pausePoll)
		default:
			if outcome, report := w.set(exists); report && c.config.OnOutcome != nil {
				c.config.OnOutcome(outcome)
			}
			if exists {
				again = time.After(pausedPoll)
			}
		}
		select {
		case <-again:
		case <-w.wake:
		case <-ctx.Done():
			return
		}
	}
}

func (w *pauseWatch) current() pauseState {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.state
}

// steer calls setPaused now and at each change.
func (w *pauseWatch) steer(setPaused func(bool)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setPaused = setPaused
	setPaused(w.state != notPaused)
}

// set returns an outcome if a pause has begun or ended. It names no handler, since a new
// instance does not know the name until the pause is over.
func (w *pauseWatch) set(isPaused bool) (outcome delivery.Outcome, report bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	last, next := w.state, notPaused
	outcome = delivery.Outcome{Kind: delivery.Resumed, Queue: w.queue.name, Started: time.Now()}
	if isPaused {
		next, outcome.Kind, outcome.Err = paused, delivery.Paused, health.ErrQueuePaused
	}
	if next == last {
		return outcome, false
	}
	close(w.changed)
	w.state, w.since, w.changed = next, outcome.Started, make(chan struct{})
	if w.setPaused != nil {
		w.setPaused(isPaused)
	}
	return outcome, isPaused || last == paused
}

// awaitResume reports false if ctx or the client ends first.
func (w *pauseWatch) awaitResume(ctx context.Context) bool {
	for {
		w.mu.Lock()
		state, changed := w.state, w.changed
		w.mu.Unlock()
		if state == notPaused {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		case <-w.queue.client.openCtx.Done():
			return false
		}
	}
}

// explain gives paused subscriptions their reason, and adds those of stock subscribers.
func (w *pauseWatcher) explain(subscriptions []health.Subscription) []health.Subscription {
	queues := map[string]bool{}
	for _, watch := range w.paused() {
		if queues[watch.queue.name] = true; watch.stock {
			watch.mu.Lock()
			subscriptions = append(subscriptions, health.Subscription{Topic: watch.queue.topic, Queue: watch.queue.name, State: health.Paused, Since: watch.since})
			watch.mu.Unlock()
		}
	}
	for i, s := range subscriptions {
		if s.State == health.Paused && queues[s.Queue] {
			subscriptions[i].Err = health.ErrQueuePaused
		}
	}
	return subscriptions
}
