package rabbitmq

import (
	"context"
	"errors"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func (c *channel) BacklogQueues() scheduler.BacklogQueues {
	return scheduler.BacklogQueues{Count: layout.BacklogQueues, Beyond: 16, TTL: layout.BacklogTTL}
}

// Release has a channel of its own, whose closing returns to the front whatever it could not move.
func (c *channel) Release(ctx context.Context, queue, count int) (records []delivery.Record, isEmpty bool, err error) {
	name := c.client.config.Scheme.Tier(c.queue.name, layout.BacklogDelay(queue), 0).Name
	err = link.OnChannel(c.conn, func(ch *amqp091.Channel) (err error) {
		var copies []outgoing
		var last uint64
		isEmpty, err = quorum.Take(ch, name, "millpond-backlog", count, func(d amqp091.Delivery) {
			last, records = d.DeliveryTag, append(records, delivery.ReadRecord(wire.Lookup(d.Headers)))
			original := wire.Original(d, c.queue.name)
			copies = append(copies, outgoing{Message: confirm.Message{RoutingKey: c.queue.name, Publishing: wire.Woken(d, original.Exchange, original.RoutingKey)}})
		})
		if err != nil || len(copies) == 0 {
			return err
		}
		errs := c.client.store(ctx, copies...)
		for i, err := range errs {
			if err != nil { // a full queue would otherwise get the same ones at each try
				return errors.Join(err, ackUpTo(ch, last-uint64(len(errs)-i)))
			}
		}
		return ackUpTo(ch, last)
	})
	if link.HasCode(err, amqp091.NotFound) || link.HasCode(err, amqp091.AccessRefused) { // so its copies went down the ladder
		return nil, true, nil
	}
	return records, isEmpty, err
}

func ackUpTo(ch *amqp091.Channel, tag uint64) error {
	if tag == 0 { // which would mean all
		return nil
	}
	return ch.Ack(tag, true)
}
