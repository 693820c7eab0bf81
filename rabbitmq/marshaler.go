package rabbitmq

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Marshaler reads any AMQP message, where the stock one refuses every header that is not a
// string, and so every message that has been through a delay queue. It writes what stock
// peers read. A message that is published again with its own context keeps its header types
// and its properties, except for expiration and user_id.
type Marshaler struct {
	// Inner does the encoding, and sees each message as it was first published. If it
	// refuses typed headers it is given them as text. Nil means amqp.DefaultMarshaler{}.
	Inner amqp.Marshaler
}

type arrivalKey struct{}

// arrival is a delivery as first published, and the ID that it was decoded to.
type arrival struct {
	amqp091.Delivery
	uuid string
}

// Received returns the AMQP delivery behind a handler's context, as it was first published:
// with its exchange, routing key, properties and typed headers. Do not change its body or headers.
func Received(ctx context.Context) (amqp091.Delivery, bool) {
	if a := arrivalOf(ctx); a != nil {
		return a.Delivery, true
	}
	return amqp091.Delivery{}, false
}

func arrivalOf(ctx context.Context) *arrival {
	if d := scheduler.From(ctx); d != nil {
		if from := copierOf(d); from != nil {
			return &from.arrival
		}
	}
	a, _ := ctx.Value(arrivalKey{}).(*arrival)
	return a
}

func (a *arrival) context(parent context.Context) context.Context {
	return context.WithValue(parent, arrivalKey{}, a)
}

func lossless(m amqp.Marshaler) Marshaler {
	switch m := m.(type) {
	case Marshaler:
		return m
	case stockMarshaler:
		return m.Marshaler
	}
	return Marshaler{Inner: m}
}

func (m Marshaler) inner() amqp.Marshaler {
	if m.Inner == nil {
		return amqp.DefaultMarshaler{}
	}
	return m.Inner
}

// Unmarshal implements amqp.Marshaler.
func (m Marshaler) Unmarshal(d amqp091.Delivery) (*message.Message, error) {
	a := arriveUnnamed(d)
	msg, err := m.decode(a)
	if err != nil {
		return nil, err
	}
	a.uuid = msg.UUID
	msg.SetContext(a.context(msg.Context()))
	return msg, nil
}

// arriveUnnamed serves where the queue is unknown: a returning copy is routed by its queue's name.
func arriveUnnamed(d amqp091.Delivery) *arrival {
	queue := ""
	if d.Exchange == "" {
		queue = d.RoutingKey
	}
	return new(arrive(d, queue))
}

func arrive(d amqp091.Delivery, queue string) arrival {
	d.Acknowledger = nil // settling is not the handler's to do
	return arrival{Delivery: wire.Original(d, queue)}
}

// decode leaves a untouched, whatever the inner marshaler or the handler does to their copy.
func (m Marshaler) decode(a *arrival) (msg *message.Message, err error) {
	defer func() {
		if value := recover(); value != nil {
			msg, err = nil, fmt.Errorf("the marshaler panicked: %v", value)
		}
	}()
	inner, d := m.inner(), a.Delivery
	d.Body = bytes.Clone(a.Body)
	if _, readsOnly := inner.(amqp.DefaultMarshaler); !readsOnly {
		d.Headers = maps.Clone(a.Headers)
	}
	if msg, err = inner.Unmarshal(d); err != nil {
		if headers, typed := asText(a.Headers); typed {
			d.Headers, d.Body = headers, bytes.Clone(a.Body)
			msg, err = inner.Unmarshal(d)
		}
	}
	if err != nil {
		return nil, err
	}
	// A fresh message, as one that the marshaler built by hand could not be acked safely.
	if msg.Acked() == nil || msg.Metadata == nil {
		msg = msg.Copy()
	}
	msg.UUID = cmp.Or(msg.UUID, a.MessageId)
	return msg, nil
}

// undecoded stands for a message that its marshaler refused.
func (a *arrival) undecoded() *message.Message {
	return message.NewMessage(cmp.Or(wire.Text(a.Headers[amqp.DefaultMessageUUIDHeaderKey]), a.MessageId), bytes.Clone(a.Body))
}

func asText(headers amqp091.Table) (text amqp091.Table, typed bool) {
	text = make(amqp091.Table, len(headers))
	for key, value := range headers {
		_, isText := value.(string)
		typed = typed || !isText
		if key != "CC" && !wire.IsBrokers(key) { // as text, these do harm when metadata is forwarded
			text[key] = wire.Text(value)
		}
	}
	return text, typed
}

// Marshal implements amqp.Marshaler.
func (m Marshaler) Marshal(msg *message.Message) (amqp091.Publishing, error) {
	p, err := m.inner().Marshal(msg)
	if err != nil {
		return p, err
	}
	maps.DeleteFunc(p.Headers, func(key string, _ any) bool { return wire.IsBrokers(key) })
	if a := arrivalOf(msg.Context()); a != nil && a.uuid == msg.UUID && bytes.Equal(a.Body, p.Body) {
		a.restore(&p)
		if record := delivery.ReadRecord(msg.Metadata.Get); !record.Parked.IsZero() && p.Headers != nil {
			// Parked on a topic, from where it may be replayed.
			maps.Copy(p.Headers, wire.Copy(a.Delivery, record).Headers)
		}
	}
	return p, nil
}

// restore gives p back what Watermill's metadata could not hold.
func (a *arrival) restore(p *amqp091.Publishing) {
	for key, value := range a.Headers {
		if text, ok := p.Headers[key].(string); ok && text == wire.Text(value) {
			p.Headers[key] = value
		}
	}
	p.ContentType = cmp.Or(p.ContentType, a.ContentType)
	p.ContentEncoding = cmp.Or(p.ContentEncoding, a.ContentEncoding)
	p.Priority = cmp.Or(p.Priority, a.Priority)
	p.CorrelationId = cmp.Or(p.CorrelationId, a.CorrelationId)
	p.ReplyTo = cmp.Or(p.ReplyTo, a.ReplyTo)
	p.MessageId = cmp.Or(p.MessageId, a.MessageId)
	p.Timestamp = cmp.Or(p.Timestamp, a.Timestamp)
	p.Type = cmp.Or(p.Type, a.Type)
	p.AppId = cmp.Or(p.AppId, a.AppId)
}
