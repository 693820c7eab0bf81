// Scheduled sends push notifications now, to be delivered later.
//
// They wait in the broker, which needs no plugin, and a short delay never waits behind
// a long one. Try -speed 10.
package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
)

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	pond, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig(url)})
	if err != nil {
		return err
	}
	defer pond.Close()

	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return err
	}
	if err := sub.SubscribeInitialize("pushes"); err != nil {
		return err
	}
	err = pond.Publisher().Publish("pushes",
		push("rate your ride", 5*time.Minute),
		push("your driver is here", 2*time.Minute),
		push("your driver is near", 10*time.Second),
	)
	if err != nil {
		return err
	}

	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("pusher", "pushes", sub, func(msg *message.Message) error {
		slog.Info("pushing", "item", string(msg.Payload))
		return nil
	})
	return router.Run(ctx)
}

func push(text string, after time.Duration) *message.Message {
	slog.Info("scheduling", "item", text)
	msg := message.NewMessage(watermill.NewUUID(), []byte(text))
	delay.Message(msg, delay.For(example.Scale(after)))
	return msg
}
