package rabbitmq

import (
	"context"
	"errors"
	"maps"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/topology"
)

// outgoing is a message, and the declaring that must come before it is sent.
type outgoing struct {
	confirm.Message
	// declare, if set, makes sure that the message's queues were declared after since.
	declare func(ctx context.Context, since time.Time) (declarations, error)
	// mayBeUnroutable says that the bindings are not ours, so declaring again cannot mend them.
	mayBeUnroutable bool
	// waitUntilDurable sends the message only once its queues have aged.
	waitUntilDurable bool
	// onConfirmed, if set, comes before the wait for its queues to age.
	onConfirmed func()
	// firstTTL is the TTL of the delay queue that it enters, if any.
	firstTTL time.Duration
}

func (c *Client) toQueue(queue topology.Queue, p amqp091.Publishing) outgoing {
	return outgoing{
		RoutingKey: queue.Name, Publishing: p,
		declare: func(ctx context.Context, since time.Time) (declarations, error) {
			return c.declarer.queues(ctx, since, queue)
		},
	}
}

// downLadder takes a publishing whose headers it may add to.
func (c *Client) downLadder(delay time.Duration, to topology.Destination, p amqp091.Publishing) (outgoing, error) {
	route, err := layout.Of(c.config.Scheme).Route(delay, p.Priority, to)
	if err != nil {
		return outgoing{}, err
	}
	return c.along(route, to.RoutingKey, p), nil
}

func (c *Client) along(route layout.Route, routingKey string, p amqp091.Publishing) outgoing {
	maps.Copy(p.Headers, route.Headers)
	return outgoing{
		Exchange: route.Exchange, RoutingKey: routingKey, Publishing: p,
		declare: func(ctx context.Context, since time.Time) (declarations, error) {
			return c.declarer.route(ctx, since, route)
		},
		firstTTL: route.Rungs[0],
	}
}

// store returns an error for each message: nil once it is confirmed, routed, and in a queue
// that is old enough to keep it. One whose queue or exchange turns out to be gone is
// sent once more, after declaring again.
func (c *Client) store(ctx context.Context, batch ...outgoing) []error {
	errs, sent := c.storeOnce(ctx, time.Time{}, batch)
	var again []outgoing
	var places []int
	for i, err := range errs {
		if err != nil && batch[i].needsRedeclare(err) {
			again, places = append(again, batch[i]), append(places, i)
		}
	}
	if len(again) > 0 {
		second, _ := c.storeOnce(ctx, sent, again) // all who miss a queue together declare it once
		for i, err := range second {
			errs[places[i]] = err
		}
	}
	return errs
}

func (out *outgoing) needsRedeclare(err error) bool {
	if errors.Is(err, scheduler.ErrUnroutable) {
		return out.declare != nil && !out.mayBeUnroutable
	}
	return out.declare != nil && (errors.Is(err, amqp091.ErrClosed) || link.HasCode(err, amqp091.NotFound))
}

func (c *Client) storeOnce(ctx context.Context, since time.Time, batch []outgoing) (errs []error, sent time.Time) {
	errs = make([]error, len(batch))
	declared := make([]declarations, len(batch))
	for i, out := range batch { // all of them first, so that new queues age together
		if out.declare != nil {
			declared[i], errs[i] = out.declare(ctx, since)
		}
	}
	messages := make([]confirm.Message, 0, len(batch))
	for i, out := range batch {
		if errs[i] == nil {
			errs[i] = c.applyTTLGuard(ctx, &out, declared[i])
		}
		if errs[i] == nil && out.waitUntilDurable {
			errs[i] = declared[i].waitUntilDurable(ctx)
		}
		if errs[i] == nil {
			messages = append(messages, out.Message)
		}
	}
	sent = time.Now()
	answers := c.sender.Send(ctx, messages...)
	for i := range errs {
		if errs[i] != nil {
			continue
		}
		if errs[i], answers = answers[0], answers[1:]; errs[i] == nil {
			if batch[i].onConfirmed != nil {
				batch[i].onConfirmed()
			}
			errs[i] = declared[i].waitUntilDurable(ctx)
		}
	}
	return errs, sent
}
