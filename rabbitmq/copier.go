package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// copier is the [scheduler.Broker] of one message.
type copier struct {
	arrival
	queue *workQueue
	// toSuspects sends the next delayed copy to run alone.
	toSuspects bool
	// waitUntilDurable sends a copy only once its queue has aged, so that the ack follows it at once.
	waitUntilDurable bool
	// givenBack, if set, ends when a stock subscriber has nacked the message.
	givenBack context.Context
}

func (h *copier) self() *copier { return h }

// copierOf returns nil for a delivery from another Pub/Sub.
func copierOf(d *scheduler.Delivery) *copier {
	if broker, ok := d.Broker.(interface{ self() *copier }); ok {
		return broker.self()
	}
	return nil
}

func (h *copier) Properties() scheduler.Properties {
	p := scheduler.Properties{
		Exchange: h.Exchange, RoutingKey: h.RoutingKey, MessageID: h.MessageId, CorrelationID: h.CorrelationId,
		Type: h.Type, ReplyTo: h.ReplyTo, Timestamp: h.Timestamp,
	}
	if _, showsAll := h.queue.marshaler.inner().(amqp.DefaultMarshaler); !showsAll {
		p.Headers = h.Headers
	}
	return p
}

func (h *copier) Received() *message.Message {
	msg, err := h.queue.marshaler.decode(&h.arrival)
	if err != nil {
		msg = h.undecoded()
	}
	// The same ID as the handler saw, even if the marshaler makes one up.
	msg.UUID = cmp.Or(h.uuid, msg.UUID)
	msg.SetContext(h.context(context.Background()))
	return msg
}

func (h *copier) Delay(ctx context.Context, wait scheduler.Wait, record delivery.Record) error {
	c := h.queue.client
	p := wire.Copy(h.Delivery, record)
	if err := wire.Check(p, wire.WaitingBudget(c.frameSize)); err != nil {
		return err
	}
	if h.toSuspects {
		return h.store(ctx, c.toQueue(c.config.Scheme.Suspects(h.queue.name), p))
	}
	return h.queue.wait(ctx, wait, p, h.store)
}

func (h *copier) Park(ctx context.Context, record delivery.Record) error {
	c := h.queue.client
	p, _ := wire.CopyWithin(wire.ParkedBudget(c.frameSize), h.Delivery, record) // it arrived, so it may well fit
	return h.store(ctx, c.toQueue(c.config.Scheme.DLQ(h.queue.name), p))
}

// Reject publishes rather than use basic.reject. That is unconfirmed, and after a retry it
// would route by the queue's name, which the dead-letter exchange may silently drop.
func (h *copier) Reject(ctx context.Context, exchange string, record delivery.Record) error {
	arguments := h.queue.config.Arguments
	if exchange == "" {
		var ok bool
		if exchange, ok = arguments["x-dead-letter-exchange"].(string); !ok {
			return fmt.Errorf("%w: queue %q has no x-dead-letter-exchange", scheduler.ErrUnroutable, h.queue.name)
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
	err := h.store(ctx, outgoing{Exchange: exchange, RoutingKey: key, Publishing: p})
	if link.HasCode(err, amqp091.NotFound) || link.HasCode(err, amqp091.AccessRefused) {
		return errors.Join(scheduler.ErrUnroutable, err)
	}
	return err
}

// store has no time limit: a copy that timed out would still land when an alarm lifts, beside the next try's.
func (h *copier) store(ctx context.Context, p outgoing) error {
	if h.givenBack != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(h.givenBack, cancel)()
	}
	p.waitUntilDurable = p.waitUntilDurable || h.waitUntilDurable
	return h.queue.client.store(ctx, p)[0]
}
