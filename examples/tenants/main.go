// Tenants calls a partner's API at most ten times a second for each tenant, however many
// instances run, through the Redis at REDIS_URL. A tenant with a backlog delays no other.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/limit/redislimit"
)

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	options, err := redis.ParseURL(os.Getenv("REDIS_URL"))
	if err != nil {
		return fmt.Errorf("REDIS_URL: %w", err)
	}
	rdb := redis.NewClient(options)
	defer rdb.Close()
	policy := millpond.Policy{Limit: limit.Config{
		Rate:  limit.Per(10, time.Second),
		Key:   limit.ByHeader("tenant"),
		Store: redislimit.New(rdb),
	}}
	pond, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig(url), Default: policy})
	if err != nil {
		return err
	}
	defer pond.Close()
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})
	if err != nil {
		return err
	}
	err = errors.Join(sub.SubscribeInitialize("syncs"), pond.Publisher().Publish("syncs", append(syncs("acme", 40), syncs("corner shop", 1)...)...))
	if err != nil {
		return err
	}

	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("sync", "syncs", sub, func(msg *message.Message) error {
		slog.Info("calling", "item", msg.Metadata.Get("tenant"))
		return nil
	})
	return router.Run(ctx)
}

func syncs(tenant string, n int) (messages []*message.Message) {
	for range n {
		msg := message.NewMessage(watermill.NewUUID(), nil)
		msg.Metadata.Set("tenant", tenant)
		messages = append(messages, msg)
	}
	return messages
}
