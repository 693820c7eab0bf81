package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

const backlogConsumer = "millpond-backlog"

func (q *workQueue) backlogPlace() string { return "the backlog queues of " + q.name }

func (c *channel) BacklogQueues() scheduler.BacklogQueues {
	return scheduler.BacklogQueues{Count: layout.BacklogQueues, Bypassed: c.client.bypasses.has(c.queue.backlogPlace()), Beyond: 16, TTL: layout.BacklogTTL}
}

func (c *channel) backlogQueue(number int) topology.Queue {
	return c.client.config.Scheme.Tier(c.queue.name, layout.BacklogDelay(number), 0)
}

func (c *channel) KeepBacklog(number int) {
	queue := c.backlogQueue(number)
	c.client.policies.keeper.Add(queue)
	go func() { _, _ = c.client.declarer.queues(c.closed, time.Time{}, queue) }() // the keeper renews only what has been declared
}

// Release has a channel of its own, whose closing returns to the front whatever it could not move.
func (c *channel) Release(ctx context.Context, number, count int) (records []delivery.Record, isEmpty bool, err error) {
	queue := c.backlogQueue(number)
	if d := c.client.declarer.knownQueues.latest(queue.Name); d != nil {
		_ = d.exists.wait(ctx) // a queue that is still being made has no leader
	}
	conn, err := c.client.backlog.Conn(ctx)
	if err != nil {
		return nil, false, err
	}
	err = link.OnChannel(conn, func(ch *amqp091.Channel) (err error) {
		var taken []amqp091.Delivery
		if taken, isEmpty, err = quorum.Hold(ch, queue.Name, backlogConsumer, count); err != nil {
			return err
		}
		copies := make([]outgoing, len(taken))
		for i, d := range taken {
			lookup := wire.Lookup(d.Headers)
			copies[i].Message = confirm.Message{RoutingKey: c.queue.name, Publishing: wire.Woken(d, lookup(wire.HeaderExchange), lookup(wire.HeaderRoutingKey))}
		}
		failures := c.client.store(ctx, copies...)
		allMoved := cmp.Or(failures...) == nil
		if allMoved && len(taken) == count { // or the ack would fetch as many again
			err = ch.Cancel(backlogConsumer, false)
		}
		for i, d := range taken {
			if err = cmp.Or(err, failures[i]); failures[i] != nil {
				continue
			}
			if records = append(records, delivery.ReadRecord(wire.Lookup(d.Headers))); !allMoved || i == len(taken)-1 {
				err = cmp.Or(err, d.Ack(allMoved))
			}
		}
		return err
	})
	isMissing := link.HasCode(err, amqp091.NotFound) && strings.Contains(err.Error(), "no queue") // one that is down has this code too
	if link.HasCode(err, amqp091.AccessRefused) {
		c.client.bypasses.begin(c.queue.backlogPlace(), err)
		isMissing = errors.Is(topology.Exists(conn, topology.Plan{Queues: []topology.Queue{queue}}), topology.ErrMissing)
	}
	if isMissing {
		return nil, true, nil
	}
	return records, isEmpty, err
}
