package rabbitmq

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	stockSubscriberName = "amqp.Subscriber"
	unadaptedFix        = "build the stock subscriber from pond.Adapt(config), or use pond.NewSubscriber"
	unadaptedCalls      = 3
	// Well short of a quorum queue's default delivery limit of 20.
	maxStockRedeliveries = 5
	maxRememberedNacks   = 1024
)

// Adopt runs managed for a message from this package's [Subscriber] or from a stock one
// with a config from [Client.Adapt]. It runs plain for a message from any other Pub/Sub.
//
// A message from a stock subscriber that was not adapted could not be decoded on its return
// from a tier. It gets three calls of plain and is then parked in the catch-all queue.
func (c *Client) Adopt(managed, plain message.HandlerFunc) message.HandlerFunc {
	unadapted := c.keepUnadapted(plain)
	return func(msg *message.Message) ([]*message.Message, error) {
		if delivery.Of(msg) != nil {
			return managed(msg)
		}
		if value, ok := tickets.LoadAndDelete(msg.Metadata.Get(ticketKey)); ok {
			delete(msg.Metadata, ticketKey)
			return value.(*stockArrival).handle(msg, managed)
		}
		if message.SubscriberNameFromCtx(msg.Context()) != stockSubscriberName {
			return plain(msg)
		}
		return unadapted(msg)
	}
}

// stockHandler is one handler on a stock subscriber.
type stockHandler struct {
	queue  *workQueue
	shared *delivery.Subscription

	// The stock subscriber requeues a message whose outputs could not be published before we
	// can make a copy. Its redelivery is then sent to a tier without another call.
	mu     sync.Mutex
	nacked map[string]bool
}

func (a *adapter) handler(ctx context.Context) (*stockHandler, error) {
	topic := message.SubscribeTopicFromCtx(ctx)
	key := [2]string{topic, message.HandlerNameFromCtx(ctx)}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.handlers[key] == nil {
		queue := a.queues[topic]
		if queue == nil {
			return nil, fmt.Errorf("the queue of topic %q is unknown; set TopologyBuilder before adapting the config, not after", topic)
		}
		a.handlers[key] = &stockHandler{queue: queue, shared: queue.newSubscription(), nacked: map[string]bool{}}
	}
	return a.handlers[key], nil
}

func (h *stockHandler) rememberNack(fingerprint string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.nacked) >= maxRememberedNacks {
		clear(h.nacked) // other instances took those
	}
	h.nacked[fingerprint] = true
}

func (h *stockHandler) takeNack(fingerprint string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	defer delete(h.nacked, fingerprint)
	return h.nacked[fingerprint]
}

func (s *stockArrival) handle(msg *message.Message, managed message.HandlerFunc) ([]*message.Message, error) {
	ctx, client := msg.Context(), s.adapter.client
	h, err := s.adapter.handler(ctx)
	if err != nil {
		return client.keepUnadapted(func(*message.Message) ([]*message.Message, error) { return nil, err })(msg)
	}
	hand := &inHand{arrival: arrive(s.raw, h.queue.name), queue: h.queue, returning: func() bool { return stockReturning(ctx, msg) }}
	hand.uuid = s.uuid
	source := hand.source(h.shared, wire.Resume(&s.raw, h.queue.name))
	fingerprint := func() string { return digest.Of(s.raw.Body, s.uuid) }
	source.OnLateNack = func() { h.rememberNack(fingerprint()) }
	if s.raw.Redelivered && h.takeNack(fingerprint()) {
		source.Failure = delivery.ErrNacked
	}
	msg.SetContext(hand.context(ctx))
	delivery.Attach(client.life, msg, source)

	redeliveries, _ := wire.Redeliveries(&s.raw)
	if s.decodeErr == nil && redeliveries < maxStockRedeliveries {
		return managed(msg)
	}
	return delivery.Wrap(func(d *delivery.Delivery, _ *message.Message) ([]*message.Message, error) {
		if s.decodeErr != nil {
			return nil, d.Park(undecodable(s.decodeErr))
		}
		return nil, d.PutOff(errUnsettled) // the copy's count starts again
	})(msg)
}

func (c *Client) keepUnadapted(handler message.HandlerFunc) message.HandlerFunc {
	var warned sync.Once
	call := delivery.Wrap(func(d *delivery.Delivery, msg *message.Message) ([]*message.Message, error) {
		return d.Call(handler, msg)
	})
	return func(msg *message.Message) (outputs []*message.Message, err error) {
		ctx := msg.Context()
		name := message.HandlerNameFromCtx(ctx)
		warned.Do(func() {
			c.config.Logger.Error("this handler's subscriber is not adapted, so it has no retry tiers and no dedup; "+unadaptedFix, "handler", name)
		})
		for calls := 1; ; calls++ {
			attempt := msg.CopyWithContext()
			attempt.Payload = bytes.Clone(msg.Payload)
			if outputs, err = call(attempt); err == nil || stockReturning(ctx, msg) {
				return outputs, err
			}
			if calls >= unadaptedCalls {
				parkErr := c.parkStray(msg, err)
				if parkErr == nil || errors.Is(parkErr, ErrClosed) {
					return nil, parkErr
				}
			}
			_ = sleep(c.life, time.Second)
		}
	}
}

func (c *Client) parkStray(msg *message.Message, cause error) error {
	ctx, cancel := context.WithTimeout(c.life, copyTimeout)
	defer cancel()
	p, err := amqp.DefaultMarshaler{}.Marshal(msg)
	if err != nil {
		return err
	}
	record := delivery.Record{
		Reason: cause.Error() + " (not retried: " + unadaptedFix + ")", Parked: time.Now(), Subscriber: stockSubscriberName,
		Handler: message.HandlerNameFromCtx(msg.Context()), Topic: message.SubscribeTopicFromCtx(msg.Context()),
	}.Failed(cause)
	p = wire.Copy(amqp091.Delivery{Headers: p.Headers, Body: p.Body, DeliveryMode: p.DeliveryMode}, record)
	catchAll := c.config.Scheme.CatchAll()
	if err = wire.Check(p, wire.ParkedBudget(c.frameSize)); err == nil {
		err = c.store(ctx, c.toQueue(catchAll, p))[0]
	}
	switch {
	case c.life.Err() != nil:
		return ErrClosed
	case err != nil:
		c.config.Logger.Error("cannot park a message; keeping it and trying again", "handler", record.Handler, "error", err)
	case c.config.OnOutcome != nil:
		c.config.OnOutcome(delivery.Outcome{Kind: delivery.Parked, Handler: record.Handler, Queue: catchAll.Name, Message: msg, Err: errors.New(record.Reason), Started: record.Parked})
	}
	return err
}
