// Command service is one instance of a service, for the upgrade tests. They build this file
// against both releases, so it may use only what both have.
//
// It publishes each message that it reads from its standard input, and stops cleanly when that
// ends. It prints a line of JSON for each call of its handler and for each outcome.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
)

var (
	queue      = flag.String("queue", "orders", "the work queue, or none to only publish")
	queueType  = flag.String("type", "quorum", "the type of the work queue")
	backoff    = flag.String("backoff", "1h", "the retry schedule")
	jitter     = flag.Float64("jitter", 0, "the retries' jitter")
	store      = flag.String("store", "", "redis, postgres or inbox, for dedup; table, for dead letters")
	key        = flag.String("key", "", "the dedup key, if not the release's default")
	outputs    = flag.String("outputs", "", "the topic to which each success returns an output")
	failures   = flag.Int("failures", 0, "how many calls of each message fail")
	crash      = flag.Bool("crash", false, "end the process in the handler")
	pauseAfter = flag.Int64("pause-after", 0, "stop fetching after this many calls")
)

var report = log.New(os.Stdout, "", 0)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	flag.Parse()
	ctx := context.Background()
	config := amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL"))
	config.Queue.Arguments = amqp091.Table{"x-queue-type": *queueType}
	pond := must(millpond.New(millpond.Config{AMQP: config, Default: policy(ctx), OnOutcome: func(o millpond.Outcome) {
		if o.Message != nil {
			emit(event{Kind: string(o.Kind), UUID: o.Message.UUID, Retry: o.Retry, Delay: o.Delay})
		}
	}}))
	if *queue != "" {
		router := newRouter(pond)
		go func() { check(router.Run(ctx)) }()
		<-router.Running()
	}
	emit(event{Kind: "ready"})

	for input := json.NewDecoder(os.Stdin); input.More(); {
		var line struct {
			Topic   string
			Message *message.Message
		}
		check(input.Decode(&line))
		check(pond.Publisher().Publish(line.Topic, line.Message))
		emit(event{Kind: "published", UUID: line.Message.UUID})
	}
	check(pond.Close())
}

func policy(ctx context.Context) (p millpond.Policy) {
	var schedule retry.Schedule
	check(schedule.UnmarshalText([]byte(*backoff)))
	p.Retry = retry.Config{Backoff: schedule, Jitter: *jitter}
	if *key != "" {
		check(p.Dedup.Key.UnmarshalText([]byte(*key)))
	}
	pool := func() *pgxpool.Pool { return must(pgxpool.New(ctx, os.Getenv("POSTGRES_URL"))) }
	switch *store {
	case "redis":
		p.Dedup.Store = redisstore.New(redis.NewClient(must(redis.ParseURL(os.Getenv("REDIS_URL")))))
	case "postgres":
		keys := must(pgstore.New(pool(), pgstore.Config{}))
		check(keys.CreateTable(ctx))
		p.Dedup.Store = keys
	case "inbox":
		inbox := must(pgstore.NewInbox(pool(), pgstore.Config{}))
		check(inbox.CreateTable(ctx))
		p.Dedup.Inbox = inbox
	case "table":
		table := must(pgtable.New(pool(), pgtable.Config{}))
		check(table.CreateTable(ctx))
		p.Poison.Action = poison.ParkIn(table)
	}
	return p
}

func newRouter(pond *millpond.Pond) *message.Router {
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	sub := must(pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 3}))
	var calls atomic.Int64
	router.AddHandler("billing", *queue, sub, *outputs, pond.Publisher(), func(msg *message.Message) ([]*message.Message, error) {
		if calls.Add(1) == *pauseAfter {
			check(pond.Pause("billing"))
		}
		return handle(msg)
	})
	return router
}

func handle(msg *message.Message) ([]*message.Message, error) {
	ctx := msg.Context()
	retries := retry.Count(ctx)
	emit(event{Kind: "call", UUID: msg.UUID, Retry: retries, Content: content(msg)})
	switch {
	case *crash:
		os.Exit(3)
	case string(msg.Payload) == "malformed":
		return nil, retry.Permanent(errors.New("malformed"))
	case retries < *failures:
		return nil, errors.New("bank is down, attempt " + strconv.Itoa(retries+1))
	}
	if *store == "inbox" {
		if _, err := pgstore.Tx(ctx).Exec(ctx, "INSERT INTO charges VALUES ($1)", msg.UUID); err != nil {
			return nil, err
		}
	}
	if *outputs == "" {
		return nil, nil
	}
	output := message.NewMessage(watermill.NewUUID(), msg.Payload)
	middleware.SetCorrelationID(msg.UUID, output)
	emit(event{Kind: "output", UUID: output.UUID})
	return []*message.Message{output}, nil
}

// content is all that a handler can see of a message, but for the marks of a redelivery.
func content(msg *message.Message) string {
	d, _ := rabbitmq.Received(msg.Context())
	headers, metadata := map[string]string{}, map[string]string{}
	for name, value := range d.Headers {
		headers[name] = fmt.Sprintf("%T(%[1]v)", value)
	}
	maps.Copy(metadata, msg.Metadata)
	for _, name := range []string{"x-delivery-count", "x-acquired-count", amqp.MetadataRedeliveredKey} {
		delete(headers, name)
		delete(metadata, name)
	}
	return fmt.Sprintf("%q", []any{
		msg.Payload, metadata, headers, d.Exchange, d.RoutingKey,
		d.ContentType, d.CorrelationId, d.MessageId, d.Type, d.AppId, d.ReplyTo, d.Expiration, d.Timestamp.UTC(),
	})
}

type event struct {
	Kind, UUID, Content string
	Retry               int
	Delay               time.Duration
	Time                time.Time
}

func emit(e event) {
	e.Time = time.Now()
	report.Print(string(must(json.Marshal(e))))
}
