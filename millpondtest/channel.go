package millpondtest

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// channel implements [scheduler.Channel]. The pond's lock guards it.
type channel struct {
	pond    *Pond
	queue   *queue
	amqp    amqp.Config
	session *scheduler.Session
	unacked map[*fetched]struct{}
}

type consumer struct {
	*channel
	credit int
}

func (c *channel) Consume(_ context.Context, prefetch int) error {
	defer c.pond.change(c.queue)()
	if len(c.queue.consumers) > 0 && (c.amqp.Consume.Exclusive || c.queue.consumers[0].amqp.Consume.Exclusive) {
		return scheduler.ErrStandby
	}
	c.queue.singleActive = amqpconfig.HasSingleActiveConsumer(c.amqp)
	c.session.SetStandby(c.queue.singleActive && len(c.queue.consumers) > 0)
	c.queue.consumers = append(c.queue.consumers, &consumer{c, prefetch})
	return nil
}

func (c *channel) Cancel(context.Context, bool) (bool, error) {
	c.cancel(func(f *fetched) bool { return f.givenBack.Load() })
	return true, nil
}

func (c *channel) Close() {
	c.cancel(func(*fetched) bool { return true })
	defer c.pond.change(c.queue)()
	if c.queue.owner == c {
		c.queue.owner = nil
	}
}

func (c *channel) Vacant(context.Context, bool) (bool, error) {
	defer c.pond.change(c.queue)()
	return c.queue.owner == nil && len(c.queue.consumers) == 0, nil
}

// Ownership need not remember an earlier owner, as returned messages keep their places here.
func (c *channel) Ownership(context.Context) (scheduler.Ownership, error) {
	defer c.pond.change(c.queue)()
	if c.queue.owner != nil {
		return scheduler.Owned, nil
	}
	return scheduler.NeverOrdered, nil
}

func (c *channel) Own(context.Context) error {
	defer c.pond.change(c.queue)()
	if c.queue.owner != nil {
		return scheduler.ErrStandby
	}
	c.queue.owner = c
	return nil
}

// cancel ends the consumer, and puts some of the channel's deliveries back in their places.
func (c *channel) cancel(returns func(*fetched) bool) {
	q := c.queue
	defer c.pond.change(q)()
	q.consumers = slices.DeleteFunc(q.consumers, func(other *consumer) bool { return other.channel == c })
	returned := false
	for f := range c.unacked {
		if returns(f) {
			delete(c.unacked, f)
			again := f.stored
			again.redelivered, returned = true, true
			q.ready = append(q.ready, again)
		}
	}
	if returned {
		slices.SortFunc(q.ready, func(a, b stored) int { return cmp.Compare(a.sequence, b.sequence) })
	}
}

// deliver needs the pond's lock.
func (c *consumer) deliver(s stored) {
	f := &fetched{stored: s, consumer: c}
	c.credit--
	c.unacked[f] = struct{}{}
	source := scheduler.Resume(c.queue.name, s.msg.Metadata.Get)
	source.Redelivered, source.Fingerprint = s.redelivered, s.sequence
	c.session.Receive(scheduler.Arrival{Source: source, Fetched: f, Size: len(s.msg.Payload), HasID: s.msg.UUID != ""})
}

// fetched implements [scheduler.Fetched].
type fetched struct {
	stored
	consumer  *consumer
	givenBack atomic.Bool
}

// Received hides the record, but for the poison keys of a message that another queue gave up.
func (f *fetched) Received() *message.Message {
	msg := clone(f.msg)
	record := delivery.ReadRecord(msg.Metadata.Get)
	maps.DeleteFunc(msg.Metadata, func(key, _ string) bool { return header.IsBookkeeping(key) })
	if record.Queue == f.consumer.queue.name && !record.Parked.IsZero() {
		for _, key := range []string{middleware.ReasonForPoisonedKey, middleware.PoisonedTopicKey, middleware.PoisonedHandlerKey, middleware.PoisonedSubscriberKey} {
			delete(msg.Metadata, key)
		}
	}
	return msg
}

func (f *fetched) Decode() (*message.Message, error) {
	msg := f.Received()
	if f.redelivered {
		msg.Metadata.Set(amqp.MetadataRedeliveredKey, "true")
	}
	return msg, nil
}

func (f *fetched) Properties() scheduler.Properties {
	return scheduler.Properties{Exchange: f.exchange, RoutingKey: f.routingKey}
}

func (f *fetched) copyWith(record delivery.Record) stored {
	return stored{msg: scheduler.WithRecord(f.Received(), record), exchange: f.exchange, routingKey: f.routingKey}
}

func (f *fetched) Delay(_ context.Context, wait scheduler.Wait, record delivery.Record) error {
	c, waiting := f.consumer, f.copyWith(record)
	c.pond.after(wait.Delay, func() { c.pond.push(c.queue, waiting) })
	return nil
}

func (f *fetched) Park(_ context.Context, record delivery.Record) error {
	f.consumer.pond.park(f.consumer.queue.name, stored{msg: f.Received(), exchange: f.exchange, routingKey: f.routingKey}, record, false)
	return nil
}

func (f *fetched) Reject(_ context.Context, exchange string, record delivery.Record) error {
	return f.deadLetter(exchange, f.copyWith(record))
}

func (f *fetched) deadLetter(exchange string, s stored) error {
	arguments := f.consumer.amqp.Queue.Arguments
	own, hasOwn := arguments["x-dead-letter-exchange"].(string)
	if exchange == "" && !hasOwn {
		return scheduler.ErrUnroutable
	}
	key, _ := arguments["x-dead-letter-routing-key"].(string)
	s.exchange, s.routingKey = cmp.Or(exchange, own), cmp.Or(key, s.routingKey)
	return f.consumer.pond.route(s)
}

func (f *fetched) Ack() {
	c := f.consumer
	defer c.pond.change(c.queue)()
	delete(c.unacked, f)
	c.credit++
}

func (f *fetched) Drop() {
	_ = f.deadLetter("", stored{msg: f.msg, routingKey: f.routingKey})
	f.Ack()
}

func (f *fetched) GiveBack() { f.givenBack.Store(true) }
