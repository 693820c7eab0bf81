package order_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
)

func Example() {
	policy := millpond.Policy{
		Retry: retry.Config{Backoff: retry.Steps(50 * time.Millisecond)},
		// In a service, the store is redisorder's or pgorder's.
		Order: order.Config{Key: order.ByHeader("account_id"), Store: order.NewMemoryStore()},
	}
	pond, err := millpondtest.New(millpond.Config{Default: policy, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})
	if err != nil {
		log.Fatal(err)
	}

	done := make(chan string, 4)
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("ledger", "accounts", sub, func(msg *message.Message) error {
		if msg.UUID == "deposit" && retry.Count(msg.Context()) == 0 {
			return errors.New("the bank is down")
		}
		done <- msg.UUID
		return nil
	})
	go func() { _ = router.Run(context.Background()) }()
	<-router.Running()

	for _, event := range []string{"opened", "deposit", "withdraw", "closed"} {
		msg := message.NewMessage(event, nil)
		msg.Metadata.Set("account_id", "42")
		if err := pond.Publisher().Publish("accounts", msg); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(<-done, <-done, <-done, <-done)
	// Output: opened deposit withdraw closed
}
