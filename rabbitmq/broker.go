package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// inHand is the delivery.Broker of one message.
type inHand struct {
	*arrival
	queue     *workQueue
	returning func() bool
	// handlerDone, if set, hears that only the storing of a copy is left.
	handlerDone func()
	// toSuspects sends the next delayed copy to run alone.
	toSuspects bool
	// unhurried sends a copy only once its queue is safe, so that the ack follows it at once.
	unhurried bool
	// settled, if set, ends when a stock subscriber has acked or nacked the message.
	settled context.Context
}

func (h *inHand) source(sub *delivery.Subscription, record delivery.Record) delivery.Source {
	return delivery.Source{
		Subscription: sub, Broker: h, Record: record,
		CorrelationID: h.CorrelationId, Type: h.Type, RoutingKey: h.RoutingKey,
	}
}

func (h *inHand) Returning() bool { return h.returning() }

func (h *inHand) Received() *message.Message {
	msg, err := h.queue.marshaler.decode(h.arrival)
	if err != nil {
		msg = h.undecoded()
	}
	// The same ID as the handler saw, even if the marshaler makes one up.
	msg.UUID = cmp.Or(h.uuid, msg.UUID)
	msg.SetContext(h.context(context.Background()))
	return msg
}

func (h *inHand) Delay(ctx context.Context, wait delivery.Wait, record delivery.Record) error {
	c := h.queue.client
	p := wire.Copy(h.Delivery, record)
	if err := wire.Check(p, wire.WaitingBudget(c.frameSize)); err != nil {
		return err
	}
	if h.toSuspects {
		return h.store(ctx, c.toQueue(c.config.Scheme.Suspects(h.queue.name), p))
	}
	out, err := h.queue.toWait(wait, p)
	if err != nil {
		return err
	}
	if !wait.Listed || h.queue.ephemeral() {
		return h.store(ctx, out)
	}
	if answered, err := c.tiers.try(ctx, out.RoutingKey, func(ctx context.Context) error { return h.store(ctx, out) }); answered {
		return err
	}
	return h.Delay(ctx, delivery.Wait{Delay: wait.Delay}, record)
}

func (h *inHand) Park(ctx context.Context, record delivery.Record) error {
	c := h.queue.client
	budget := wire.ParkedBudget(c.frameSize)
	p := wire.Copy(h.Delivery, record)
	// The message matters more than what we say about it.
	if wire.Check(p, budget) != nil {
		record.History, record.Reason = nil, fmt.Sprintf("%.100s", record.Reason)
		p = wire.Copy(h.Delivery, record)
	}
	if wire.Check(p, budget) != nil {
		p = wire.Bare(h.Delivery)
	}
	return h.store(ctx, c.toQueue(c.config.Scheme.DLQ(h.queue.name), p))
}

// Reject publishes rather than use basic.reject. That is unconfirmed, and after a retry it
// would route by the queue's name, which the dead-letter exchange may silently drop.
func (h *inHand) Reject(ctx context.Context, exchange string, record delivery.Record) error {
	arguments := h.queue.config.Arguments
	if exchange == "" {
		var ok bool
		if exchange, ok = arguments["x-dead-letter-exchange"].(string); !ok {
			return fmt.Errorf("%w: queue %q has no x-dead-letter-exchange", delivery.ErrUnroutable, h.queue.name)
		}
	}
	key, ok := arguments["x-dead-letter-routing-key"].(string)
	if !ok {
		key = h.RoutingKey
	}
	p := wire.Copy(h.Delivery, record)
	wire.MarkRejected(p, h.Delivery, h.queue.name)
	if err := wire.Check(p, wire.WaitingBudget(h.queue.client.frameSize)); err != nil {
		return err
	}
	err := h.store(ctx, outgoing{Message: confirm.Message{Exchange: exchange, RoutingKey: key, Publishing: p}})
	if link.HasCode(err, amqp091.NotFound) || link.HasCode(err, amqp091.AccessRefused) {
		return errors.Join(delivery.ErrUnroutable, err)
	}
	return err
}

// store has no time limit: a copy that timed out would still land when an alarm lifts, beside the next try's.
func (h *inHand) store(ctx context.Context, p outgoing) error {
	if h.handlerDone != nil {
		h.handlerDone()
	}
	if h.settled != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(h.settled, func() {
			if h.returning() {
				cancel()
			}
		})()
	}
	c := h.queue.client
	p.waitUntilDurable = p.waitUntilDurable || h.unhurried
	return c.store(ctx, p)[0]
}
