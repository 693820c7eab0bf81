// Walkthrough is the billing service of docs/walkthrough.md.
//
// It reads the queue "orders" at AMQP_URL, and publishes each of its arguments there.
// With BANK=down, every charge fails.
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/retry"
)

func charge(msg *message.Message) error {
	if os.Getenv("BANK") == "down" {
		return errors.New("the bank is down")
	}
	log.Printf("charged %s", msg.Payload)
	return nil
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(orders []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	config := amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL"))
	router := message.NewDefaultRouter(nil)

	pond, err := millpond.New(millpond.Config{
		AMQP:    config,
		Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(2*time.Second, 15*time.Second)}},
	})
	if err != nil {
		return err
	}
	defer pond.Close()
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return err
	}
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("billing", "orders", sub, charge)

	if err := sub.SubscribeInitialize("orders"); err != nil { // so that the orders have a queue to go to
		return err
	}
	for _, order := range orders {
		if err := pond.Publisher().Publish("orders", message.NewMessage(watermill.NewUUID(), []byte(order))); err != nil {
			return err
		}
	}
	return router.Run(ctx)
}
