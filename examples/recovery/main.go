// Recovery backs off on a topic exchange, and then gives up in the way that -then chooses.
//
// A message gets five calls, with gaps of 2, 4, 8 and 10 seconds. After that:
//
//	-then reject:events.dead  it goes to the queue's own dead-letter exchange
//	-then requeue             its schedule starts again
//	-then republish:errors    it goes to one queue that all handlers share, and another reads
package main

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
)

var then poison.Action

func main() {
	flag.TextVar(&then, "then", poison.Republish("errors"), "reject:events.dead, requeue or republish:errors")
	example.Main(run)
}

func run(ctx context.Context, url string) error {
	pond, err := millpond.New(millpond.Config{
		AMQP: amqp.NewDurableQueueConfig(url), // so the topic "errors" is a plain queue
		Default: millpond.Policy{
			Retry: retry.Config{Backoff: retry.Exponential{
				Initial: example.Scale(2 * time.Second), Max: example.Scale(10 * time.Second), Retries: 4,
			}},
			Poison: poison.Config{Action: then},
		},
		Handlers: map[string]millpond.Policy{"errors": {Poison: poison.Config{Action: poison.Park}}},
	})
	if err != nil {
		return err
	}
	defer pond.Close()

	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	router.AddPlugin(pond.Plugin)

	// The dead-letter exchange "events.dead", and a queue that keeps what it gets.
	if _, err := declare(pond, amqp.NewDurablePubSubConfig(url, amqp.GenerateQueueNameConstant("rejected")), "events.dead"); err != nil {
		return err
	}
	for queue, binding := range map[string]string{"payments": "payment.*", "shipping": "parcel.#"} {
		sub, err := declare(pond, events(url, queue), binding)
		if err != nil {
			return err
		}
		router.AddConsumerHandler(queue, binding, sub, callPartner)
	}
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return err
	}
	router.AddConsumerHandler("errors", "errors", sub, review)

	publisher, err := pond.NewPublisher(millpond.PublisherConfig{AMQP: events(url, "")})
	if err != nil {
		return err
	}
	for _, key := range []string{"payment.due", "parcel.eu.sent"} {
		if err := publisher.Publish(key, message.NewMessage(watermill.NewUUID(), []byte(key))); err != nil {
			return err
		}
	}
	return router.Run(ctx)
}

func events(url, queue string) amqp.Config {
	config := amqp.NewDurableTopicConfig(url, "events", queue)
	config.Exchange.Durable = true
	config.Queue.Arguments = amqp091.Table{"x-dead-letter-exchange": "events.dead"}
	return config
}

// declare returns a subscriber whose queue is already bound to topic.
func declare(pond *millpond.Pond, config amqp.Config, topic string) (message.Subscriber, error) {
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{AMQP: config})
	if err != nil {
		return nil, err
	}
	return sub, sub.SubscribeInitialize(topic)
}

func callPartner(msg *message.Message) error {
	received, _ := rabbitmq.Received(msg.Context()) // the first routing key, on every retry
	slog.Info("calling", "item", received.RoutingKey, "retry", retry.Count(msg.Context()))
	return errors.New("the partner is down")
}

func review(msg *message.Message) error {
	slog.Info("reviewing", "item", string(msg.Payload),
		"handler", msg.Metadata.Get(middleware.PoisonedHandlerKey),
		"reason", msg.Metadata.Get(middleware.ReasonForPoisonedKey))
	return nil
}
