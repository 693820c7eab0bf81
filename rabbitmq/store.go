package rabbitmq

import (
	"context"
	"errors"
	"maps"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

// parcel is a message, and the declaring that must come before it is sent.
type parcel struct {
	confirm.Message
	// declare, if set, makes sure that the parcel's queues were declared after since.
	declare func(ctx context.Context, since time.Time) (declarations, error)
	// mayBeUnroutable says that the bindings are not ours, so declaring again cannot mend them.
	mayBeUnroutable bool
	ageFirst        bool
}

func (c *Client) toQueue(queue topology.Queue, p amqp091.Publishing) parcel {
	return parcel{
		Message: confirm.Message{RoutingKey: queue.Name, Publishing: p},
		declare: func(ctx context.Context, since time.Time) (declarations, error) {
			return c.declarer.queues(ctx, since, queue)
		},
	}
}

// downLadder takes a publishing whose headers it may add to.
func (c *Client) downLadder(delay time.Duration, to topology.Destination, p amqp091.Publishing) (parcel, error) {
	route, err := c.config.Scheme.Route(delay, p.Priority, to)
	if err != nil {
		return parcel{}, err
	}
	maps.Copy(p.Headers, route.Headers)
	out := parcel{
		Message: confirm.Message{Exchange: route.Exchange, RoutingKey: to.RoutingKey, Publishing: p},
		declare: func(ctx context.Context, since time.Time) (declarations, error) {
			return c.declarer.route(ctx, since, route, p.Priority)
		},
	}
	c.guardTTL(&out, route.Rungs[0])
	return out, nil
}

// store returns an error for each parcel: nil once it is confirmed, routed, and in a queue
// that is old enough to keep it. A parcel whose queue or exchange turns out to be gone is
// sent once more, after declaring again.
func (c *Client) store(ctx context.Context, parcels ...parcel) []error {
	errs, sent := c.storeOnce(ctx, time.Time{}, parcels)
	var again []parcel
	var places []int
	for i, err := range errs {
		if err != nil && parcels[i].lostItsWay(err) {
			again, places = append(again, parcels[i]), append(places, i)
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

func (p *parcel) lostItsWay(err error) bool {
	if errors.Is(err, delivery.ErrUnroutable) {
		return p.declare != nil && !p.mayBeUnroutable
	}
	return p.declare != nil && (errors.Is(err, amqp091.ErrClosed) || link.HasCode(err, amqp091.NotFound))
}

func (c *Client) storeOnce(ctx context.Context, since time.Time, parcels []parcel) (errs []error, sent time.Time) {
	errs = make([]error, len(parcels))
	declared := make([]declarations, len(parcels))
	for i, p := range parcels { // all of them first, so that new queues age together
		if p.declare != nil {
			declared[i], errs[i] = p.declare(ctx, since)
		}
	}
	messages := make([]confirm.Message, 0, len(parcels))
	for i, p := range parcels {
		if errs[i] == nil && p.ageFirst {
			errs[i] = declared[i].safe(ctx)
		}
		if errs[i] == nil {
			messages = append(messages, p.Message)
		}
	}
	sent = time.Now()
	answers := c.sender.Send(ctx, messages...)
	for i := range errs {
		if errs[i] != nil {
			continue
		}
		if errs[i], answers = answers[0], answers[1:]; errs[i] == nil {
			errs[i] = declared[i].safe(ctx)
		}
	}
	return errs, sent
}
