package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"strings"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/keepalive"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/topology"
)

const (
	// A stock subscriber has this many rounds to reconnect before it is taken to have closed.
	idleRoundsToForget = 3
	// The broker logs each refusal, so a refused queue rests this long, or until it is next declared.
	restAfterRefusal = 5 * time.Minute
	warnAgainAfter   = time.Hour
)

// queueKeeper keeps from expiring the queues that serve the client's subscriptions, and the
// shared ones that it has used.
type queueKeeper struct {
	client *Client

	// These belong to the goroutine that calls renew.
	renewer  *keepalive.Renewer
	refused  map[*declaration]time.Time
	warnedAt time.Time

	mu         sync.Mutex
	workQueues map[string]*keptQueues
}

// keptQueues serve one work queue.
type keptQueues struct {
	names      map[string]struct{}
	idleRounds int
}

func newQueueKeeper(c *Client) *queueKeeper {
	return &queueKeeper{client: c, renewer: keepalive.New(c.dial), refused: map[*declaration]time.Time{}, workQueues: map[string]*keptQueues{}}
}

// Add keeps each tier for as long as its work queue is in use. A rung is kept with the rest of the ladder.
func (k *queueKeeper) Add(queues ...topology.Queue) {
	for _, queue := range queues {
		if workQueue, isTier := queue.Arguments["x-dead-letter-routing-key"].(string); isTier {
			k.add(workQueue, queue)
		}
	}
}

func (k *queueKeeper) add(workQueue string, queues ...topology.Queue) {
	k.mu.Lock()
	defer k.mu.Unlock()
	kept := k.workQueues[workQueue]
	if kept == nil {
		kept = &keptQueues{names: map[string]struct{}{}}
		k.workQueues[workQueue] = kept
	}
	kept.idleRounds = 0
	for _, queue := range queues {
		kept.names[queue.Name] = struct{}{}
	}
}

// forgetUnused drops the work queues that nobody has read for some rounds, and returns them.
func (k *queueKeeper) forgetUnused(ctx context.Context) (forgotten []string) {
	k.mu.Lock()
	all := maps.Clone(k.workQueues)
	k.mu.Unlock()
	subscribed := map[string]bool{}
	for _, subscription := range k.client.group.Health() {
		subscribed[subscription.Queue] = true
	}
	ctx, cancel := context.WithTimeout(ctx, keepalive.Interval/3)
	defer cancel()
	for name, kept := range all {
		used := subscribed[name] || k.mayHaveConsumers(ctx, name)
		k.mu.Lock()
		if kept.idleRounds++; used {
			kept.idleRounds = 0
		} else if kept.idleRounds >= idleRoundsToForget {
			delete(k.workQueues, name)
			forgotten = append(forgotten, name)
		}
		k.mu.Unlock()
	}
	return forgotten
}

// mayHaveConsumers asks the broker, since a stock subscriber does not say when it closes.
func (k *queueKeeper) mayHaveConsumers(ctx context.Context, workQueue string) bool {
	conn, err := k.client.control.Conn(ctx)
	if err != nil || ctx.Err() != nil {
		return true
	}
	queue, err := inspect(ctx, conn, workQueue)
	return queue.Consumers > 0 || err != nil && !link.HasCode(err, amqp091.NotFound)
}

// declared returns the queues to keep, each with its last declaration.
func (k *queueKeeper) declared() map[string]*declaration {
	scheme, known := k.client.config.Scheme, &k.client.declarer.knownQueues
	own := map[string]struct{}{scheme.CatchAll().Name: {}}
	k.mu.Lock()
	for _, kept := range k.workQueues {
		maps.Copy(own, kept.names)
	}
	k.mu.Unlock()

	ladder, queues := cmp.Or(scheme.Prefix, "millpond")+".delay.", map[string]*declaration{}
	known.mu.Lock()
	defer known.mu.Unlock()
	for name, d := range known.byName {
		if _, ok := own[name]; ok || strings.HasPrefix(name, ladder) {
			queues[name] = d
		}
	}
	return queues
}

func (k *queueKeeper) renew(ctx context.Context) {
	maps.DeleteFunc(k.refused, func(_ *declaration, at time.Time) bool { return time.Since(at) > restAfterRefusal })
	major, _ := k.client.control.Version()
	for name, d := range k.declared() {
		if _, refused := k.refused[d]; refused {
			continue
		}
		declared := d.exists.isDone()
		err := k.renewer.Renew(ctx, major, name)
		if declared && errors.Is(err, keepalive.ErrMissing) || errors.Is(err, keepalive.ErrForbidden) {
			k.refused[d] = time.Now()
		}
		if err == nil || errors.Is(err, keepalive.ErrMissing) {
			continue
		}
		if ctx.Err() != nil || !k.client.control.Connected() { // an outage has its own lines in the log
			return
		}
		if time.Since(k.warnedAt) > warnAgainAfter {
			k.warnedAt = time.Now()
			k.client.config.Logger.Warn("cannot keep a queue from expiring, which matters if a broker policy gives it expires", "queue", name, "error", err)
		}
		if errors.Is(err, keepalive.ErrNoConnection) {
			return
		}
	}
}
