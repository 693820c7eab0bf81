// Requestreply asks for quotes with Watermill's requestreply component, and gets one answer to each.
//
// A failure is retried while the caller waits, and is its answer only once it is final.
// The answer to a caller that has gone is dropped. Try -speed 5.
package main

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/components/requestreply"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/retry"
)

type (
	getQuote struct{ Item string }
	quote    struct{ Cents int }
)

const requestQueue = "quotes"

var marshaler = cqrs.JSONMarshaler{GenerateName: cqrs.StructName}

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	second := example.Scale(time.Second)
	var replies finalReplies
	pond, err := millpond.New(millpond.Config{
		AMQP:      amqp.NewDurableQueueConfig(url),
		Default:   millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(second, 2*second)}},
		OnOutcome: replies.onOutcome,
	})
	if err != nil {
		return err
	}
	defer pond.Close()
	if replies.Backend, err = newBackend(pond, url, time.Minute); err != nil {
		return err
	}

	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	processor, err := cqrs.NewCommandProcessorWithConfig(router, cqrs.CommandProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return requestQueue, nil },
		SubscriberConstructor: func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return pond.NewSubscriber(millpond.SubscriberConfig{})
		},
		Marshaler: marshaler,
	})
	if err != nil {
		return err
	}
	if err := processor.AddHandlers(requestreply.NewCommandHandlerWithResult("GetQuote", &replies, price)); err != nil {
		return err
	}

	go func() {
		<-router.Running()
		err := errors.Join(ask(ctx, pond, url, second, "slow"), ask(ctx, pond, url, time.Minute, "flaky", "broken", "unknown", "tea"))
		if err != nil {
			slog.Error("cannot ask", "error", err)
		}
	}()
	return router.Run(ctx)
}

// ask is the caller, which would be another service.
func ask(ctx context.Context, pond *millpond.Pond, url string, timeout time.Duration, items ...string) error {
	backend, err := newBackend(pond, url, timeout)
	if err != nil {
		return err
	}
	bus, err := cqrs.NewCommandBusWithConfig(pond.Publisher(), cqrs.CommandBusConfig{
		GeneratePublishTopic: func(cqrs.CommandBusGeneratePublishTopicParams) (string, error) { return requestQueue, nil },
		Marshaler:            marshaler,
	})
	if err != nil {
		return err
	}
	for _, item := range items {
		reply, err := requestreply.SendWithReply(ctx, bus, backend, getQuote{Item: item})
		switch {
		case err != nil:
			return err
		case reply.Error != nil:
			slog.Info("no quote", "item", item, "reason", reply.Error.Error())
		default:
			slog.Info("quoted", "item", item, "cents", reply.HandlerResult.Cents)
		}
	}
	return nil
}

// price stands in for work that goes wrong in a different way for each item.
func price(ctx context.Context, request *getQuote) (quote, error) {
	slog.Info("pricing", "item", request.Item, "retry", retry.Count(ctx))
	switch item := request.Item; {
	case item == "slow":
		time.Sleep(example.Scale(5 * time.Second))
	case item == "unknown":
		return quote{}, retry.Permanent(errors.New("no such item"))
	case item == "broken", item == "flaky" && retry.Count(ctx) == 0:
		return quote{}, errors.New("the price list is down")
	}
	return quote{Cents: 250}, nil
}
