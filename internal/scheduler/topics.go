package scheduler

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/contextkey"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// observeUnknown serves a message from any other Pub/Sub. Its consumer group is unknown,
// so each handler stands for a queue of its own.
func observeUnknown(msg *message.Message) *Delivery {
	ctx := msg.Context()
	topic, handler := message.SubscribeTopicFromCtx(ctx), message.HandlerNameFromCtx(ctx)
	sub := &Subscription{Topic: topic, Queue: topic + "/" + handler}
	sub.belongsTo(ctx)
	source := Source{Record: delivery.Record{Queue: sub.Queue}}
	observer := Observer{CopyCtx: context.WithoutCancel(ctx)}
	if topics, ok := ctx.Value(contextkey.Topics{}).(*contextkey.TopicsValue); ok && topics.Handler == handler {
		source = Resume(sub.Queue, topics.Received.Metadata.Get)
		source.Broker = topicBroker{topics, topic}
		observer.Returning = func() bool { return errors.Is(topics.Received.Context().Err(), context.Canceled) }
	}
	return (&observed{Observer: observer}).newDelivery(sub, source, msg)
}

// topicBroker stores copies for [delivery.Topics].
type topicBroker struct {
	topics *contextkey.TopicsValue
	topic  string
}

func (b topicBroker) Received() *message.Message {
	msg := b.topics.Received.Copy()
	maps.DeleteFunc(msg.Metadata, func(key, _ string) bool { return header.IsBookkeeping(key) })
	return msg
}

func (topicBroker) Properties() Properties { return Properties{} }

func (b topicBroker) Delay(_ context.Context, wait Wait, record delivery.Record) error {
	msg := WithRecord(b.Received(), record)
	delay.Message(msg, delay.For(wait.Delay))
	return b.topics.Publisher.Publish(b.topic+".retry."+span.Format(span.Ceil(wait.Delay, time.Millisecond)), msg)
}

func (b topicBroker) Park(_ context.Context, record delivery.Record) error {
	return b.topics.Publisher.Publish(b.topic+".dlq", WithRecord(b.Received(), record))
}

func (topicBroker) Reject(context.Context, string, delivery.Record) error {
	return ErrUnroutable // there are no exchanges here
}
