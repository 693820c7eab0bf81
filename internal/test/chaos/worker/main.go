// Worker is the service that the chaos run kills. It takes chaos.Settings as its argument.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/chaos"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/pgorder"
	"github.com/millpond-go/millpond/middleware/order/redisorder"
	"github.com/millpond-go/millpond/middleware/retry"
)

func main() {
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		log.Fatal("the test has gone")
	}()
	log.SetFlags(log.Lmicroseconds)
	slog.SetLogLoggerLevel(slog.LevelWarn)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()

	var settings chaos.Settings
	if err := json.Unmarshal([]byte(os.Args[1]), &settings); err != nil {
		log.Fatal(err)
	}
	if err := run(ctx, settings); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, settings chaos.Settings) error {
	redisOptions, err := redis.ParseURL(settings.RedisURL)
	if err != nil {
		return err
	}
	rdb := redis.NewClient(redisOptions)
	pool, err := pgxpool.New(ctx, settings.PostgresURL+"&pool_max_conns=9")
	if err != nil {
		return err
	}
	defer pool.Close()
	inbox, err := pgstore.NewInbox(pool, pgstore.Config{})
	if err != nil {
		return err
	}
	if err := inbox.CreateTable(ctx); err != nil {
		return err
	}
	orderPool, err := pgxpool.New(ctx, settings.PostgresURL+"&pool_max_conns=2")
	if err != nil {
		return err
	}
	defer orderPool.Close()
	orderTable, err := pgorder.New(orderPool, pgorder.Config{})
	if err != nil {
		return err
	}
	if err := orderTable.CreateTable(ctx); err != nil {
		return err
	}

	config := millpond.Config{
		AMQP:         amqp.NewDurableQueueConfig(settings.AMQPURLs[0]),
		FailoverURLs: settings.AMQPURLs[1:],
		Default: millpond.Policy{
			Retry: retry.Config{
				Backoff: retry.Steps(settings.Steps...),
				Jitter:  settings.Jitter,
				Rules:   []retry.Rule{{When: retry.Is(errRare), Backoff: rareBackoff(len(settings.Steps))}},
			},
			Dedup: dedup.Config{Key: dedup.ByCorrelationID, Lease: 3 * time.Second},
		},
		Handlers: map[string]millpond.Policy{},
	}
	for _, lane := range settings.Lanes {
		policy := millpond.Policy{Order: order.Config{Store: redisorder.New(rdb).WithPrefix(settings.RedisPrefix + ":order:")}}
		switch lane.Dedup {
		case chaos.Redis:
			policy.Dedup.Store = redisstore.New(rdb).WithPrefix(settings.RedisPrefix)
		case chaos.Inbox:
			policy.Dedup.Inbox, policy.Order.Store = inbox, orderTable
		case chaos.NoDedup:
			policy.Dedup.Store = dedup.None
		}
		if lane.Ordered {
			policy.Order.Key = order.ByHeader(chaos.KeyHeader)
		}
		config.Handlers[lane.Queue()] = policy
	}
	pond, err := millpond.New(config)
	if err != nil {
		return err
	}
	defer pond.Close()

	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	running := router.Running()
	ready := make(chan struct{})
	for _, lane := range settings.Lanes {
		sub, err := pond.NewSubscriber(millpond.SubscriberConfig{AMQP: lane.AMQP(), Concurrency: 16})
		if err != nil {
			return err
		}
		router.AddConsumerHandler(lane.Queue(), lane.Queue(), sub, handler{settings.Steps, ready}.handle)
	}
	go func() {
		<-running
		fmt.Println(chaos.Ready)
		close(ready)
	}()
	return router.Run(ctx)
}

func rareBackoff(retries int) retry.Backoff {
	return retry.Exponential{Initial: chaos.RareDelay, Max: chaos.RareDelay, Retries: retries}
}
