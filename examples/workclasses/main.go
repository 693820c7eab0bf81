// Workclasses runs two classes of work on one router, each under its own policy.
//
// An order gets 3 retries from 5 seconds, doubling, and is then kept and reported. An image
// gets 5 retries from an hour, doubling, and is then dropped without a sound. An error that
// no retry can fix skips the retries of both. Try -speed 3600.
//
// Failed orders are kept in orders.dlq or, with -table, in the Postgres at POSTGRES_URL.
package main

import (
	"context"
	"errors"
	"flag"
	"log/slog"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

var useTable = flag.Bool("table", false, "keep failed orders in a table at POSTGRES_URL")

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	keep := poison.Park
	if *useTable {
		pool, err := pgxpool.New(ctx, os.Getenv("POSTGRES_URL"))
		if err != nil {
			return err
		}
		defer pool.Close()
		if keep, err = parkInTable(ctx, pool); err != nil {
			return err
		}
	}

	pond, err := millpond.New(millpond.Config{
		AMQP: amqp.NewDurableQueueConfig(url),
		Handlers: map[string]millpond.Policy{
			"orders": {
				Retry:  retry.Config{Backoff: retry.Exponential{Initial: example.Scale(5 * time.Second), Retries: 3}},
				Poison: poison.Config{Action: keep},
			},
			"images": {
				Retry:  retry.Config{Backoff: retry.Exponential{Initial: example.Scale(time.Hour), Retries: 5}},
				Poison: poison.Config{Action: poison.Discard},
			},
		},
		OnOutcome: track,
	})
	if err != nil {
		return err
	}
	defer pond.Close()

	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})
	if err != nil {
		return err
	}
	for topic, items := range map[string][]string{
		"orders": {"good order", "unlucky order", "invalid order"},
		"images": {"good image", "unlucky image", "invalid image"},
	} {
		if err := sub.SubscribeInitialize(topic); err != nil {
			return err
		}
		for _, item := range items {
			if err := pond.Publisher().Publish(topic, message.NewMessage(watermill.NewUUID(), []byte(item))); err != nil {
				return err
			}
		}
	}

	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	router.AddPlugin(pond.Plugin) // reports a misspelled name in Handlers
	router.AddConsumerHandler("orders", "orders", sub, work)
	router.AddConsumerHandler("images", "images", sub, work)
	return router.Run(ctx)
}

func work(msg *message.Message) error {
	item := string(msg.Payload)
	slog.Info("working", "item", item, "retry", retry.Count(msg.Context()))
	switch item {
	case "unlucky order", "unlucky image":
		return errors.New("timed out")
	case "invalid order", "invalid image":
		return retry.Permanent(errors.New("malformed"))
	}
	return nil
}

// track is where Sentry, or any other error tracker, would be called.
func track(outcome millpond.Outcome) {
	switch outcome.Kind {
	case delivery.Parked:
		slog.Warn("reporting", "item", string(outcome.Message.Payload), "reason", outcome.Err)
	case delivery.Discarded:
		slog.Info("dropping", "item", string(outcome.Message.Payload))
	}
}
