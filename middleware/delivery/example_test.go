package delivery_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ExampleTopics() {
	pubSub := gochannel.NewGoChannel(gochannel.Config{Persistent: true}, nil)
	router := message.NewDefaultRouter(nil)
	defer router.Close()

	router.AddConsumerHandler("billing", "orders", pubSub, func(msg *message.Message) error {
		return errors.New("bank is down")
	}).AddMiddleware(
		delivery.Topics(pubSub),
		must(poison.New(poison.Config{})),
		must(retry.New(retry.Config{Backoff: retry.Steps(5 * time.Minute)})),
	)
	// Stands for whatever brings a copy back when it is due.
	router.AddHandler("return", "orders.retry.5m", pubSub, "orders", pubSub, message.PassthroughHandler)
	go router.Run(context.Background()) //nolint:errcheck // it ends with Close

	_ = pubSub.Publish("orders", message.NewMessage("1", nil))
	parked := <-must(pubSub.Subscribe(context.Background(), "orders.dlq"))
	parked.Ack()
	record := delivery.ReadRecord(parked.Metadata.Get)
	fmt.Println(record.Reason, "after", record.Retries, "retry")
	// Output: bank is down after 1 retry
}
