package delivery

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/span"
)

// Topics lets the middlewares work on any Pub/Sub. Add it in front of them. A delayed
// copy is published to "<topic>.retry.<delay>" with Watermill's delay metadata, and a
// parked one to "<topic>.dlq". Bringing a delayed copy back to its topic is up to you,
// and a copy is only as safe as pub makes it.
func Topics(pub message.Publisher) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			if Of(msg) != nil {
				return next(msg)
			}
			ctx := msg.Context()
			source := withoutBroker(ctx).Source
			source.Record = ResumeRecord(source.Record.Queue, msg.Metadata.Get)
			maps.DeleteFunc(msg.Metadata, func(key, _ string) bool { return IsBookkeeping(key) })
			broker := &topicBroker{pub: pub, topic: source.Subscription.Topic, ctx: ctx, received: msg.Copy()}
			broker.received.Payload = bytes.Clone(msg.Payload)
			source.Broker = broker
			Attach(context.WithoutCancel(ctx), msg, source)
			return next(msg)
		}
	}
}

type topicBroker struct {
	pub      message.Publisher
	topic    string
	ctx      context.Context
	received *message.Message
}

func (b *topicBroker) Received() *message.Message { return b.received.Copy() }

func (b *topicBroker) Delay(_ context.Context, wait Wait, record Record) error {
	msg := WithRecord(b.Received(), record)
	delay.Message(msg, delay.For(wait.Delay))
	return b.pub.Publish(b.topic+".retry."+span.Format(span.Ceil(wait.Delay, time.Millisecond)), msg)
}

func (b *topicBroker) Park(_ context.Context, record Record) error {
	return b.pub.Publish(b.topic+".dlq", WithRecord(b.Received(), record))
}

func (b *topicBroker) Reject(context.Context, string, Record) error {
	return ErrUnroutable // there are no exchanges here
}

func (b *topicBroker) Returning() bool { return errors.Is(b.ctx.Err(), context.Canceled) }

// WithRecord writes record into msg's metadata and returns msg.
func WithRecord(msg *message.Message, record Record) *message.Message {
	maps.Copy(msg.Metadata, record.Headers())
	return msg
}
