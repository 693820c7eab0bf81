// Cqrs gives a command handler, an event handler and a handler group a policy each, by name.
//
// Each fails in its own way, and none of them sees another's retries. Try -speed 60.
package main

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

type (
	bookRoom   struct{ Guest string }
	roomBooked struct{ Guest string }
)

var marshaler = cqrs.JSONMarshaler{GenerateName: cqrs.StructName}

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	second, minute := example.Scale(time.Second), example.Scale(time.Minute)
	pond, err := millpond.New(millpond.Config{
		AMQP: amqp.NewDurableQueueConfig(url),
		Handlers: map[string]millpond.Policy{
			"BookRoom":  {Retry: retry.Config{Backoff: retry.Steps(second, 10*second)}},
			"SendEmail": {Retry: retry.Config{Backoff: retry.Steps(minute)}, Poison: poison.Config{Action: poison.Discard}},
			"Reports":   {Retry: retry.Config{Backoff: retry.Exponential{Initial: 5 * second, Retries: 10}}},
		},
	})
	if err != nil {
		return err
	}
	defer pond.Close()

	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	router.AddPlugin(pond.Plugin)
	events, err := setUpEvents(pond, router, url)
	if err != nil {
		return err
	}
	commands, err := setUpCommands(pond, router, events)
	if err != nil {
		return err
	}

	go func() {
		<-router.Running()
		if err := commands.Send(ctx, bookRoom{Guest: "Ada"}); err != nil {
			slog.Error("cannot send the command", "error", err)
		}
	}()
	return router.Run(ctx)
}

// setUpCommands sends commands through one queue.
func setUpCommands(pond *millpond.Pond, router *message.Router, events *cqrs.EventBus) (*cqrs.CommandBus, error) {
	processor, err := cqrs.NewCommandProcessorWithConfig(router, cqrs.CommandProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return "commands", nil },
		SubscriberConstructor: func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return pond.NewSubscriber(millpond.SubscriberConfig{})
		},
		Marshaler: marshaler,
	})
	if err != nil {
		return nil, err
	}
	err = processor.AddHandlers(cqrs.NewCommandHandler("BookRoom", func(ctx context.Context, command *bookRoom) error {
		if err := failAtFirst(ctx, "BookRoom", 1); err != nil {
			return err
		}
		return events.Publish(ctx, roomBooked{Guest: command.Guest})
	}))
	if err != nil {
		return nil, err
	}
	return cqrs.NewCommandBusWithConfig(pond.Publisher(), cqrs.CommandBusConfig{
		GeneratePublishTopic: func(cqrs.CommandBusGeneratePublishTopicParams) (string, error) { return "commands", nil },
		Marshaler:            marshaler,
	})
}

// setUpEvents fans events out, to a queue for each handler or group.
func setUpEvents(pond *millpond.Pond, router *message.Router, url string) (*cqrs.EventBus, error) {
	fanout := func(name string) amqp.Config {
		return amqp.NewDurablePubSubConfig(url, amqp.GenerateQueueNameTopicNameWithSuffix(name))
	}
	processor, err := cqrs.NewEventProcessorWithConfig(router, cqrs.EventProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return "bookings", nil },
		SubscriberConstructor: func(params cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return pond.NewSubscriber(millpond.SubscriberConfig{AMQP: fanout(params.HandlerName)})
		},
		Marshaler: marshaler,
	})
	if err != nil {
		return nil, err
	}
	groups, err := cqrs.NewEventGroupProcessorWithConfig(router, cqrs.EventGroupProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.EventGroupProcessorGenerateSubscribeTopicParams) (string, error) { return "bookings", nil },
		SubscriberConstructor: func(params cqrs.EventGroupProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return pond.NewSubscriber(millpond.SubscriberConfig{AMQP: fanout(params.EventGroupName)})
		},
		Marshaler: marshaler,
	})
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		processor.AddHandlers(cqrs.NewEventHandler("SendEmail", func(ctx context.Context, _ *roomBooked) error {
			return failAtFirst(ctx, "SendEmail", 100)
		})),
		groups.AddHandlersGroup("Reports", cqrs.NewGroupEventHandler(func(ctx context.Context, _ *roomBooked) error {
			return failAtFirst(ctx, "Reports", 3)
		})),
	)
	if err != nil {
		return nil, err
	}
	publisher, err := pond.NewPublisher(millpond.PublisherConfig{AMQP: fanout("")})
	if err != nil {
		return nil, err
	}
	return cqrs.NewEventBusWithConfig(publisher, cqrs.EventBusConfig{
		GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return "bookings", nil },
		Marshaler:            marshaler,
	})
}

// failAtFirst stands in for work that fails so many times before it succeeds.
func failAtFirst(ctx context.Context, handler string, failures int) error {
	slog.Info("handling", "item", handler, "retry", retry.Count(ctx))
	if retry.Count(ctx) < failures {
		return errors.New("a dependency is down")
	}
	return nil
}
