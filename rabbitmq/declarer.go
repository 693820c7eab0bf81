package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/semaphore"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/topology"
)

const (
	// A queue whose loss no publish would reveal is declared again this often while in use.
	recheckAfter   = 5 * time.Second
	longestTurn    = 2 * time.Second
	maxDeclarers   = 8
	declareTimeout = 30 * time.Second
)

// declarer declares each queue once for all who need it, and knows when it is safe.
type declarer struct {
	life    context.Context
	link    *link.Link
	scheme  topology.Scheme
	spine   topology.Plan
	turns   *semaphore.Weighted
	warming sync.Map

	mu    sync.Mutex
	known map[string]*declaration
}

// declaration is a queue on its way to existing, and then to being safe.
type declaration struct {
	begun          time.Time
	exists, isSafe result
}

type result struct {
	done chan struct{}
	err  error
}

func (r *result) set(err error) {
	r.err = err
	close(r.done)
}

func (r *result) wait(ctx context.Context) error {
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *result) failed() bool {
	select {
	case <-r.done:
		return r.err != nil
	default:
		return false
	}
}

type declarations []*declaration

// safe waits until each queue can be trusted with the only copy of a message.
func (ds declarations) safe(ctx context.Context) error {
	for _, d := range ds {
		if err := d.isSafe.wait(ctx); err != nil {
			return fmt.Errorf("a new queue may not have lasted: %w", err)
		}
	}
	return nil
}

func newDeclarer(life context.Context, l *link.Link, scheme topology.Scheme) *declarer {
	return &declarer{
		life: life, link: l, scheme: scheme, spine: scheme.Spine(),
		turns: semaphore.NewWeighted(maxDeclarers), known: map[string]*declaration{},
	}
}

// queues returns once each queue has been declared at some time after since.
func (dc *declarer) queues(ctx context.Context, since time.Time, queues ...topology.Queue) (declarations, error) {
	started := make(declarations, len(queues))
	for i := range queues {
		started[i] = dc.start(queues[i].Name, since, topology.Plan{Queues: queues[i : i+1]})
	}
	var errs []error
	for _, d := range started {
		errs = append(errs, d.exists.wait(ctx))
	}
	return started, errors.Join(errs...)
}

// route is [declarer.queues] for a way down the ladder.
func (dc *declarer) route(ctx context.Context, since time.Time, route topology.Route, priority uint8) (declarations, error) {
	since = recently(since)
	spine := dc.start("", since, dc.spine)
	if err := spine.exists.wait(ctx); err != nil {
		return nil, err
	}
	declared, err := dc.queues(ctx, since, route.Queues...)
	if err == nil {
		dc.warm(route, priority)
	}
	return append(declared, spine), err
}

// recently is since, or the time of the last recheck due if that is later.
func recently(since time.Time) time.Time {
	if due := time.Now().Add(-recheckAfter); since.Before(due) {
		return due
	}
	return since
}

// warm declares the other digits of a route's positions, so that the next delay need not
// wait for its rungs to age.
func (dc *declarer) warm(route topology.Route, priority uint8) {
	for i, rung := range route.Rungs {
		if _, done := dc.warming.LoadOrStore(route.Queues[i].Name, true); done {
			continue
		}
		siblings := dc.scheme.Siblings(rung, priority)
		for _, sibling := range siblings {
			dc.warming.Store(sibling.Name, true)
		}
		go func() {
			for _, sibling := range siblings {
				_, _ = dc.queues(dc.life, time.Time{}, sibling) // its first user reports a fault
			}
		}()
	}
}

func (dc *declarer) start(key string, since time.Time, plan topology.Plan) *declaration {
	dc.mu.Lock()
	defer dc.mu.Unlock()
	last := dc.known[key]
	if last != nil {
		if last.isSafe.failed() {
			last = nil
		} else if !last.begun.Before(since) {
			return last
		}
	}
	d := &declaration{begun: time.Now(), exists: result{done: make(chan struct{})}, isSafe: result{done: make(chan struct{})}}
	dc.known[key] = d
	go dc.declare(d, last, plan)
	return d
}

func (dc *declarer) declare(d, last *declaration, plan topology.Plan) {
	ctx, cancel := context.WithTimeout(dc.life, declareTimeout)
	defer cancel()
	// Even a queue that we find may be another instance's, made a moment ago.
	var seenBefore bool
	conn, err := link.Await(ctx, func() (*amqp091.Connection, error) {
		if err := dc.turns.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		// A queue that never answers gives up its turn, or a few tries would use them all.
		release := sync.OnceFunc(func() { dc.turns.Release(1) })
		defer time.AfterFunc(longestTurn, release).Stop()
		defer release()
		conn, err := dc.link.Conn(ctx)
		if err != nil {
			return nil, err
		}
		seenBefore = last != nil && topology.Exists(conn, plan) == nil
		return conn, topology.Declare(conn, plan)
	})
	if errors.Is(err, context.DeadlineExceeded) && len(plan.Queues) > 0 {
		err = fmt.Errorf("no answer to declaring queue %q; if the broker is up, see whether it has a leader: %w", plan.Queues[0].Name, err)
	}
	if err != nil {
		d.isSafe.set(err) // first, so that whoever hears of it starts afresh
		d.exists.set(err)
		return
	}
	d.exists.set(nil)
	if seenBefore {
		d.isSafe.set(last.isSafe.wait(ctx))
		return
	}
	if err = sleep(ctx, quorum.SafeAge); err == nil {
		// An answer on the same connection shows that the broker outlived the wait.
		err = link.Do(ctx, func() error { return topology.Exists(conn, plan) })
	}
	d.isSafe.set(err)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
