package rabbitmq

import (
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cespare/xxhash/v2"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
)

// fetched is an unacked delivery of a channel. It implements [scheduler.Fetched].
type fetched struct {
	copier
	channel *channel
	// suspected marks a message that has been left unsettled, by this delivery's account or its record's.
	suspected bool
	// onSettled, if set, follows the ack, the reject or the giving back.
	onSettled func()
}

func (c *channel) arrive(d *amqp091.Delivery) (scheduler.Arrival, *fetched) {
	c.acks.track(d.DeliveryTag)
	source := sourceOf(d, c.queue.name)
	f := &fetched{arrival: arrive(*d, c.queue.name), queue: c.queue, channel: c}
	f.suspected = d.Redelivered || source.Record.Suspicions > 0
	_, hasUUID := d.Headers[amqp.DefaultMessageUUIDHeaderKey]
	return scheduler.Arrival{
		Source: source, Fetched: f, Size: len(d.Body), Expired: hasExpired(d),
		HasID: d.MessageId != "" || hasUUID && d.Headers[amqp.DefaultMessageUUIDHeaderKey] != "",
	}, f
}

// hasExpired tells a copy that has left its delay queue from one that someone has moved on purpose.
func hasExpired(d *amqp091.Delivery) bool { return d.Headers["x-death"] != nil }

func sourceOf(d *amqp091.Delivery, queue string) scheduler.Source {
	source := scheduler.Resume(queue, wire.Lookup(d.Headers))
	source.Redelivered, source.HasPriority, source.Fingerprint = d.Redelivered, d.Priority > 0, fingerprint(d)
	return source
}

// fingerprint leaves out the headers that the broker changes between deliveries. Order stores keep it.
func fingerprint(d *amqp091.Delivery) uint64 {
	sum := xxhash.Sum64(d.Body) + uint64(d.Timestamp.Unix()) + sumOf(d.Exchange, d.RoutingKey, d.MessageId, d.CorrelationId, d.Type, d.ReplyTo)
	for name, value := range d.Headers {
		if !wire.IsBrokers(name) {
			sum += sumOf(name, wire.Text(value))
		}
	}
	return sum
}

func sumOf(fields ...string) uint64 {
	joined := make([]byte, 0, 256)
	for _, field := range fields {
		joined = append(append(joined, field...), 0)
	}
	return xxhash.Sum64(joined)
}

func (f *fetched) Decode() (*message.Message, error) {
	msg, err := f.queue.marshaler.decode(&f.arrival)
	if err != nil {
		return nil, err
	}
	f.uuid = msg.UUID
	if f.suspected {
		msg.Metadata.Set(amqp.MetadataRedeliveredKey, "true")
	}
	return msg, nil
}

func (f *fetched) Ack() {
	f.channel.acks.ack(f.DeliveryTag)
	f.settled()
}

func (f *fetched) Drop() {
	f.channel.acks.reject(f.DeliveryTag)
	f.settled()
}

func (f *fetched) GiveBack() {
	f.channel.acks.giveBack(f.DeliveryTag)
	f.settled()
}

func (f *fetched) settled() {
	if f.onSettled != nil {
		f.onSettled()
	}
}
