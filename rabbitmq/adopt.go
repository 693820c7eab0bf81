package rabbitmq

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	stockSubscriberName = "amqp.Subscriber"
	unadaptedFix        = "build each stock subscriber from its own pond.Adapt(config), changed no further, or use pond.NewSubscriber"
	unadaptedCalls      = 3
)

var errTakenBack = errors.New("the broker took this message back during a pause, and will deliver it again")

// adopt runs managed for a message from this package's [Subscriber] or from a stock one
// with a config from [Client.adapt]. It runs plain for a message from any other Pub/Sub.
//
// A message from a stock subscriber that was not adapted could not be decoded on its return
// from a tier. It gets three calls of plain and is then parked in the catch-all queue.
func (c *Client) adopt(managed, plain message.HandlerFunc) message.HandlerFunc {
	unadapted := c.keepUnadapted(plain)
	return func(msg *message.Message) (outputs []*message.Message, err error) {
		if scheduler.Of(msg) != nil {
			return managed(msg)
		}
		ctx := msg.Context()
		arrived, adapted := tickets.LoadAndDelete(msg.Metadata.Get(ticketKey))
		switch {
		case adapted:
			delete(msg.Metadata, ticketKey)
			outputs, err = arrived.(*stockArrival).handle(msg, managed, unadapted)
		case message.SubscriberNameFromCtx(ctx) == stockSubscriberName:
			outputs, err = unadapted(msg)
		default:
			return plain(msg)
		}
		if errors.Is(err, scheduler.ErrInterrupted) {
			// If the client closed first, a nack now would loop until a delivery limit dropped the message.
			<-ctx.Done()
		}
		return outputs, err
	}
}

// stockHandler is one handler on a stock subscriber.
type stockHandler struct {
	queue  *workQueue
	shared *scheduler.Subscription
}

// handler returns nil if the queue is not known for certain.
func (a *adapter) handler(ctx context.Context) *stockHandler {
	topic := message.SubscribeTopicFromCtx(ctx)
	key := [2]string{topic, message.HandlerNameFromCtx(ctx)}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.handlers[key] == nil {
		queue := a.queues[topic]
		if queue == nil && len(a.queues) == 1 { // a wrapper has renamed the topic
			queue = slices.Collect(maps.Values(a.queues))[0]
		}
		if queue == nil {
			return nil
		}
		a.handlers[key] = &stockHandler{queue: queue, shared: queue.newSubscription()}
	}
	return a.handlers[key]
}

func (s *stockArrival) handle(msg *message.Message, managed, unadapted message.HandlerFunc) ([]*message.Message, error) {
	ctx, client := msg.Context(), s.adapter.client
	h := s.adapter.handler(ctx)
	switch {
	case h == nil && s.decodeErr != nil:
		return client.keepUnadapted(func(*message.Message) ([]*message.Message, error) { return nil, scheduler.Undecodable(s.decodeErr) })(msg)
	case h == nil:
		return unadapted(msg)
	}
	returning := stockReturning(msg)
	givenBack, end := context.WithCancel(context.Background())
	context.AfterFunc(ctx, func() {
		if returning() {
			end()
		}
	})
	broker := &copier{arrival: arrive(s.raw, h.queue.name), queue: h.queue, givenBack: givenBack}
	broker.uuid = s.uuid
	source := sourceOf(&s.raw, h.queue.name)
	source.Broker = broker
	d := scheduler.Observe(msg, h.shared, source, scheduler.Observer{CopyCtx: client.openCtx, Returning: returning})

	if pause := s.adapter.pauseOf(h.queue); pause.current() != notPaused {
		// Its consumer cannot be cancelled, so the message waits here, and keeps the next ones back.
		if !pause.awaitResume(ctx) {
			return nil, d.SettleNow(d.PutOff(health.ErrQueuePaused))
		}
		if ch, ok := s.raw.Acknowledger.(*amqp091.Channel); ok && ch.IsClosed() {
			return nil, errTakenBack
		}
	}
	returns, exact := wire.Redeliveries(&s.raw)
	switch failure := d.EarlierFailure(); {
	case s.decodeErr != nil:
		return nil, d.SettleNow(d.Park(scheduler.Undecodable(s.decodeErr)))
	case failure != nil:
		return nil, d.SettleNow(d.Fail(failure))
	case hasExpired(&s.raw) && !d.AwaitDue():
		return nil, d.SettleNow(d.PutBack())
	case exact && returns >= h.queue.returnsToCopy():
		return nil, d.SettleNow(d.PutOff(errUnsettled))
	}
	return managed(msg)
}

func (c *Client) keepUnadapted(handler message.HandlerFunc) message.HandlerFunc {
	var warned sync.Once
	return func(msg *message.Message) (outputs []*message.Message, err error) {
		name, returning := message.HandlerNameFromCtx(msg.Context()), stockReturning(msg)
		warned.Do(func() {
			c.config.Logger.Error("this handler's subscriber is not adapted, so it has no retry tiers and no dedup; "+unadaptedFix, "handler", name)
		})
		for calls := 1; ; calls++ {
			attempt := msg.CopyWithContext()
			attempt.Payload = bytes.Clone(msg.Payload)
			if outputs, err = scheduler.Call(handler, attempt); err == nil || returning() {
				return outputs, err
			}
			if calls >= unadaptedCalls && c.parkStray(msg, err) == nil {
				return nil, nil
			}
			if scheduler.Sleep(c.openCtx, time.Second) != nil {
				return nil, scheduler.ErrInterrupted
			}
		}
	}
}

func (c *Client) parkStray(msg *message.Message, cause error) error {
	ctx, cancel := context.WithTimeout(c.openCtx, defaultPublishTimeout)
	defer cancel()
	p, err := amqp.DefaultMarshaler{}.Marshal(msg)
	if err != nil {
		return err
	}
	record := scheduler.WithFailure(delivery.Record{
		Reason: cause.Error() + " (not retried: " + unadaptedFix + ")", Parked: time.Now(), Subscriber: stockSubscriberName,
		Handler: message.HandlerNameFromCtx(msg.Context()), Topic: message.SubscribeTopicFromCtx(msg.Context()),
	}, cause)
	p = wire.Copy(amqp091.Delivery{Headers: p.Headers, Body: p.Body, DeliveryMode: p.DeliveryMode}, record)
	catchAll := c.config.Scheme.CatchAll()
	if err = wire.Check(p, wire.ParkedBudget(c.frameSize)); err == nil {
		err = c.store(ctx, c.toQueue(catchAll, p))[0]
	}
	switch {
	case err != nil:
		c.config.Logger.Error("cannot park a message; keeping it and trying again", "handler", record.Handler, "error", err)
	case c.config.OnOutcome != nil:
		c.config.OnOutcome(delivery.Outcome{Kind: delivery.Parked, Handler: record.Handler, Queue: catchAll.Name, Message: msg, Err: errors.New(record.Reason), Started: record.Parked})
	}
	return err
}
