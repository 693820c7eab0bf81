package rabbitmq

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/topology"
)

// workQueue is a queue that a handler reads, and the queues that serve it.
type workQueue struct {
	client    *Client
	topic     string
	name      string
	config    amqp.QueueConfig
	marshaler Marshaler

	mu       sync.Mutex
	listed   []time.Duration
	expiring map[string]struct{}
}

func (c *Client) newWorkQueue(params amqp.BuildTopologyParams, config amqp.Config) *workQueue {
	return &workQueue{
		client: c, topic: params.Topic, name: params.QueueName, config: config.Queue, marshaler: lossless(config.Marshaler),
		expiring: map[string]struct{}{},
	}
}

// ephemeral queues go with their consumer, so nothing is declared for them until it is needed.
func (q *workQueue) ephemeral() bool { return q.config.Exclusive || q.config.AutoDelete }

func (q *workQueue) newSubscription() *scheduler.Subscription {
	c := q.client
	return &scheduler.Subscription{
		Topic: q.topic, Queue: q.name, Namespace: c.control.VHost(), Logger: c.config.Logger,
		OnOutcome: c.config.OnOutcome, PolicyOf: c.pond.PolicyOf, Orders: c.pond.Orders,
		OnTiers: func(delays []time.Duration) {
			q.expect(delays)
			go func() {
				if err := q.prepare(c.openCtx, time.Time{}); err != nil && c.openCtx.Err() == nil {
					c.config.Logger.Error("cannot declare a retry tier; a message that needs it will try the ladder", "queue", q.name, "error", err)
				}
			}()
		},
	}
}

func (q *workQueue) expect(delays []time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.listed = append(q.listed, delays...)
}

// prepare declares the DLQ and every tier known to be needed.
func (q *workQueue) prepare(ctx context.Context, since time.Time) error {
	if err := q.client.checkCanCopy(ctx); err != nil || q.ephemeral() {
		return err
	}
	scheme := q.client.config.Scheme
	queues := []topology.Queue{scheme.DLQ(q.name), scheme.Suspects(q.name)}
	q.mu.Lock()
	for _, delay := range q.listed {
		queues = append(queues, scheme.Tier(q.name, delay, 0))
	}
	q.mu.Unlock()
	if err := q.client.policies.admit(q.name, queues); err != nil {
		return err
	}
	_, err := q.client.declarer.queues(ctx, since, queues...)
	if err == nil { // a subscription can do without this one, and says so when it has to
		_, _ = q.client.declarer.queues(ctx, since, scheme.CrashCounter(q.name))
	}
	return err
}

// wait stores a copy that is to come back. If its tier or backlog queue cannot be used, it
// waits in the queue's own rungs, and failing those in the shared ones.
func (q *workQueue) wait(ctx context.Context, wait scheduler.Wait, p amqp091.Publishing, store storeFunc) error {
	c := q.client
	try := func(place string, out outgoing) (bool, error) {
		out.onConfirmed = wait.OnConfirmed
		return c.bypasses.try(ctx, place, out, store)
	}
	switch {
	case q.ephemeral():
		return store(ctx, q.toExpiringTier(wait, p))
	case wait.Listed:
		out := q.toTier(wait.Delay, p)
		if done, err := try(out.RoutingKey, out); done {
			return err
		}
	case wait.Backlog > 0:
		if done, err := try(q.backlogPlace(), q.toTier(layout.BacklogDelay(wait.Backlog), p)); done {
			return err
		}
	}

	route, err := layout.Of(c.config.Scheme).RetryRoute(wait.Delay, p.Priority, q.name)
	if err != nil {
		return err
	}
	c.policies.keeper.Add(route.Queues[:len(route.Rungs)]...)
	if done, err := try("the own rungs of "+q.name, c.along(route, q.name, p)); done {
		return err
	}
	shared, err := c.downLadder(wait.Delay, topology.Destination{RoutingKey: q.name}, p)
	if err != nil {
		return err
	}
	shared.onConfirmed = wait.OnConfirmed
	return store(ctx, shared)
}

func (q *workQueue) toTier(delay time.Duration, p amqp091.Publishing) outgoing {
	c := q.client
	tier := c.config.Scheme.Tier(q.name, delay, p.Priority)
	c.policies.keeper.Add(tier)
	out := c.toQueue(tier, p)
	out.firstTTL = delay
	return out
}

// toExpiringTier avoids the ladder, whose exit queue would outlive an ephemeral queue.
func (q *workQueue) toExpiringTier(wait scheduler.Wait, p amqp091.Publishing) outgoing {
	c := q.client
	if !wait.Listed { // two significant digits keep the tiers few
		step := layout.Resolution
		for wait.Delay > 100*step {
			step *= 10
		}
		wait.Delay = span.Ceil(wait.Delay, step)
	}
	tier := layout.Of(c.config.Scheme).ExpiringTier(q.name, wait.Delay, p.Priority)
	q.mu.Lock()
	q.expiring[tier.Name] = struct{}{}
	q.mu.Unlock()
	out := c.toQueue(tier, p)
	out.declare = func(ctx context.Context, since time.Time) (declarations, error) {
		// Only declaring renews it. A classic queue need not age.
		_, err := c.declarer.queues(ctx, recently(since), tier)
		return nil, err
	}
	return out
}

func (q *workQueue) hasExpiringTiers() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.expiring) > 0
}

// removeExpiringTiers tidies up once an ephemeral queue has gone. If it fails, they expire.
func (q *workQueue) removeExpiringTiers(ctx context.Context) {
	q.mu.Lock()
	tiers := q.expiring
	q.expiring = map[string]struct{}{}
	q.mu.Unlock()
	conn, err := q.client.control.Conn(ctx)
	if err != nil {
		return
	}
	_ = link.Do(ctx, func() error {
		self := topology.Plan{Queues: []topology.Queue{{Name: q.name}}}
		if !errors.Is(topology.Exists(conn, self), topology.ErrMissing) {
			return nil // someone still reads it
		}
		return link.OnChannel(conn, func(ch *amqp091.Channel) error {
			for name := range tiers {
				if _, err := ch.QueueDelete(name, false, false, false); err != nil {
					return err
				}
			}
			return nil
		})
	})
}
