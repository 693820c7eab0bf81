package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/semaphore"

	"github.com/millpond-go/millpond/internal/layout"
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

// declarer declares each queue and exchange once for all who need it, and knows when a queue is durable.
type declarer struct {
	clientCtx context.Context
	link      *link.Link
	spine     topology.Plan
	turns     *semaphore.Weighted

	knownQueues, knownExchanges declarationCache
	// canCopy is set once the login is known to have write access to the default exchange.
	canCopy atomic.Bool
}

func newDeclarer(clientCtx context.Context, l *link.Link, scheme topology.Scheme) *declarer {
	return &declarer{clientCtx: clientCtx, link: l, spine: layout.Of(scheme).Spine(), turns: semaphore.NewWeighted(maxDeclarers)}
}

// queues returns once each queue has been declared at some time after since.
func (dc *declarer) queues(ctx context.Context, since time.Time, queues ...topology.Queue) (declarations, error) {
	started := make(declarations, len(queues))
	for i, queue := range queues {
		started[i] = dc.knownQueues.start(queue.Name, since, func(d, last *declaration) { dc.declareQueue(d, last, queue) })
	}
	return started, dc.await(ctx, started...)
}

// exchange returns once declare has run for name at some time after since.
func (dc *declarer) exchange(ctx context.Context, known *declarationCache, name string, since time.Time, declare func(*amqp091.Connection) error) error {
	return dc.await(ctx, known.start(name, since, func(d, _ *declaration) {
		_, err := dc.inTurn(declare)
		d.finish(err)
	}))
}

// route is [declarer.queues] for a way down the ladder.
func (dc *declarer) route(ctx context.Context, since time.Time, route layout.Route) (declarations, error) {
	since = recently(since)
	for _, exchanges := range [][]topology.Exchange{dc.spine.Exchanges, route.Exchanges} {
		if len(exchanges) == 0 {
			continue
		}
		name := exchanges[len(exchanges)-1].Name // the last stands for them all
		declare := func(conn *amqp091.Connection) error {
			return topology.Declare(conn, topology.Plan{Exchanges: exchanges})
		}
		if err := dc.exchange(ctx, &dc.knownExchanges, name, since, declare); err != nil {
			return nil, err
		}
	}
	return dc.queues(ctx, since, slices.Concat(route.Queues, dc.spine.Queues)...)
}

// recently is since, or the time of the last recheck due if that is later.
func recently(since time.Time) time.Time {
	if due := time.Now().Add(-recheckAfter); since.Before(due) {
		return due
	}
	return since
}

func (dc *declarer) await(ctx context.Context, started ...*declaration) error {
	var errs []error
	for _, d := range started {
		if !d.exists.isDone() {
			if _, err := dc.link.Conn(ctx); err != nil { // which says why there is none
				return err
			}
		}
		errs = append(errs, d.exists.wait(ctx))
	}
	return errors.Join(errs...)
}

func (dc *declarer) declareQueue(d, last *declaration, queue topology.Queue) {
	plan := topology.Plan{Queues: []topology.Queue{queue}}
	var unchanged bool
	var young []string
	conn, err := dc.inTurn(func(conn *amqp091.Connection) error {
		// Without a mark, all that shows a queue to be the one we saw is that it is still there.
		unchanged = last != nil && !last.marked.Load() && topology.Exists(conn, plan) == nil
		err := topology.Declare(conn, plan)
		if err == nil && !unchanged && queue.Arguments["x-queue-type"] == "quorum" {
			young = quorum.Unmarked(conn, queue.Name)
		}
		if err == nil && conn.IsClosed() { // so a mark that was not found says nothing
			return amqp091.ErrClosed
		}
		return err
	})
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer to declaring queue %q; if the broker is up, see whether it has a leader: %w", queue.Name, err)
	}
	if err != nil {
		d.finish(err)
		return
	}

	ctx, cancel := context.WithTimeout(dc.clientCtx, declareTimeout)
	defer cancel()
	var marked bool
	if unchanged {
		if err = last.exists.wait(ctx); err != nil {
			d.finish(err)
			return
		}
		d.firstSeen = last.firstSeen
		d.exists.set(nil)
		err = last.durable.wait(ctx)
		marked = last.marked.Load()
	} else {
		if len(young) > 0 {
			d.firstSeen = time.Now()
		}
		d.exists.set(nil)
		marked, err = quorum.Age(ctx, conn, young...)
	}
	d.marked.Store(marked)
	d.durable.set(err)
}

// inTurn runs declare beside only a few others, since a connection's channels are limited.
func (dc *declarer) inTurn(declare func(*amqp091.Connection) error) (*amqp091.Connection, error) {
	if err := dc.turns.Acquire(dc.clientCtx, 1); err != nil {
		return nil, link.ErrClosed
	}
	release := sync.OnceFunc(func() { dc.turns.Release(1) })
	defer release()
	conn, err := dc.link.Conn(dc.clientCtx)
	if err != nil {
		return nil, err
	}
	// A queue that never answers gives up its turn, or a few tries would use them all.
	defer time.AfterFunc(longestTurn, release).Stop()
	ctx, cancel := context.WithTimeout(dc.clientCtx, declareTimeout)
	defer cancel()
	return conn, link.Do(ctx, func() error { return declare(conn) })
}
