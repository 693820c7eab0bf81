package rabbitmq

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/millpond-go/millpond/internal/keepalive"
	"github.com/millpond-go/millpond/internal/scheduler"
)

const (
	pausePoll = time.Second
	// A paused queue's marker is also looked for this often, in case it was deleted by hand.
	pausedPoll = 15 * time.Second
	// A subscription starts after this long with no answer, but handles nothing until there is one.
	firstLookWait = 5 * time.Second
)

// pauseWatcher follows, for all of a client's subscriptions, whether their queues are paused
// for every instance. While nothing changes, that takes one question a second.
type pauseWatcher struct {
	client  *Client
	started sync.Once

	mu      sync.Mutex
	watches map[*pauseWatch]struct{}
}

func newPauseWatcher(c *Client) *pauseWatcher {
	return &pauseWatcher{client: c, watches: map[*pauseWatch]struct{}{}}
}

// watch returns once the queue's state is known, or has been waited for long enough. An
// ephemeral queue is never paused, and costs nothing.
func (w *pauseWatcher) watch(queue *workQueue, stock bool) *pauseWatch {
	if queue.ephemeral() {
		return &pauseWatch{state: notPaused, stop: func() {}}
	}
	w.started.Do(func() {
		counter := &pauseCounter{client: w.client}
		counter.changed() // before the first look, so that no change falls between the two
		go w.follow(counter)
		go w.keepFromExpiring()
	})
	ctx, stop := context.WithCancel(w.client.openCtx)
	known := make(chan struct{})
	watch := &pauseWatch{
		queue: queue, marker: w.client.config.Scheme.PauseMarker(queue.name).Name, stock: stock,
		wake: make(chan struct{}, 1), stop: stop, changed: known,
	}
	w.mu.Lock()
	w.watches[watch] = struct{}{}
	w.mu.Unlock()
	go func() {
		watch.run(ctx)
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.watches, watch)
	}()
	select {
	case <-known:
	case <-time.After(firstLookWait):
	case <-ctx.Done():
	}
	return watch
}

func (w *pauseWatcher) all() []*pauseWatch {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Keys(w.watches))
}

func (w *pauseWatcher) paused() []*pauseWatch {
	return slices.DeleteFunc(w.all(), func(watch *pauseWatch) bool { return watch.current() != paused })
}

// follow has each watch look twice after a change, since another node of a cluster may learn of a marker a moment late.
func (w *pauseWatcher) follow(counter *pauseCounter) {
	var changed, changedBefore bool
	for scheduler.Sleep(w.client.openCtx, pausePoll) == nil {
		if changedBefore, changed = changed, len(w.all()) > 0 && counter.changed(); !changed && !changedBefore {
			continue
		}
		for _, watch := range w.all() {
			select {
			case watch.wake <- struct{}{}:
			default:
			}
		}
	}
}

// keepFromExpiring uses each paused queue and its marker, which with no consumer an expiry would delete.
func (w *pauseWatcher) keepFromExpiring() {
	c := w.client
	renewer := keepalive.New(c.dial)
	defer renewer.Close()
	refused := map[string]bool{} // the broker would log each try
	for scheduler.Sleep(c.openCtx, keepalive.Interval) == nil {
		major, _ := c.control.Version()
		watches := w.paused()
		if len(watches) == 0 {
			renewer.Close()
			clear(refused)
		}
		for _, watch := range watches {
			for _, name := range []string{watch.queue.name, watch.marker} {
				if !refused[name] {
					err := renewer.Renew(c.openCtx, major, name)
					refused[name] = errors.Is(err, keepalive.ErrMissing) || errors.Is(err, keepalive.ErrForbidden)
				}
			}
		}
	}
}
