package millpond_test

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func handle(*message.Message) error { return nil }

func Example() {
	url, rdb := os.Getenv("AMQP_URL"), redis.NewClient(&redis.Options{})
	router := message.NewDefaultRouter(nil)

	pond, err := millpond.New(millpond.Config{
		AMQP: amqp.NewDurableQueueConfig(url), // the service's own watermill-amqp config
		Default: millpond.Policy{
			Retry: retry.Config{Backoff: retry.Steps(5*time.Minute, 10*time.Minute, 15*time.Minute)},
			Dedup: dedup.Config{Store: redisstore.New(rdb)}, // a go-redis client
		},
		Handlers: map[string]millpond.Policy{ // by router handler name
			"thumbnails": {
				Retry:  retry.Config{Backoff: retry.Exponential{Initial: time.Hour, Multiplier: 2, Max: 8 * time.Hour, Retries: 5}},
				Poison: poison.Config{Action: poison.Discard},
			},
		},
	})
	check(err)
	defer pond.Close()

	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 64})
	check(err)
	router.AddMiddleware(pond.Middleware)
	router.AddPlugin(pond.Plugin) // reports a name in Handlers that no handler has
	router.AddConsumerHandler("billing", "orders", sub, handle)
	router.AddConsumerHandler("thumbnails", "images", sub, handle)
	check(router.Run(context.Background()))
}

func ExamplePolicy() {
	var backoff retry.Schedule
	flag.TextVar(&backoff, "backoff", retry.Schedule{}, "delays, such as 5m,10m,15m")
	flag.Parse()

	policy := millpond.Policy{
		Brake: brake.Config{Failures: 20, When: retry.Is(syscall.ECONNREFUSED)},
	}
	policy.Retry.Backoff = backoff

	pond, err := millpond.New(millpond.Config{
		AMQP:    amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL")),
		Default: policy,
		OnOutcome: func(o millpond.Outcome) {
			if o.Kind == delivery.Parked {
				log.Printf("%s gave up on %s after %d retries: %v", o.Handler, o.Message.UUID, o.Retry, o.Err)
			}
		},
	})
	check(err)
	defer pond.Close()
}

func ExamplePolicy_payments() {
	rdb := redis.NewClient(&redis.Options{})

	pond, err := millpond.New(millpond.Config{
		AMQP: amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL")),
		Default: millpond.Policy{
			// The queue gets one charge for each order, and the order's number is its correlation ID.
			Dedup: dedup.Config{Store: redisstore.New(rdb), Key: dedup.ByCorrelationID},
		},
		Handlers: map[string]millpond.Policy{
			"billing": {Timeout: 30 * time.Second},
		},
	})
	check(err)
	defer pond.Close()
}

func ExamplePond_Publisher() {
	pond, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL"))})
	check(err)
	defer pond.Close()

	msg := message.NewMessage(watermill.NewUUID(), []byte("your parcel is near"))
	delay.Message(msg, delay.For(5*time.Minute))
	err = pond.Publisher().Publish("pushes", msg)

	if failure, ok := errors.AsType[*rabbitmq.PublishError](err); ok {
		for _, failed := range failure.Failed {
			log.Printf("send %s again: %v", failed.Message.UUID, failed.Err)
		}
	}
}

func ExamplePond_Adapt() {
	config, logger := amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL")), watermill.NopLogger{}
	pond, err := millpond.New(millpond.Config{AMQP: config})
	check(err)
	defer pond.Close()

	adapted, err := pond.Adapt(config)
	check(err)
	sub, err := amqp.NewSubscriber(adapted, logger)
	check(err)
	defer sub.Close()
}
