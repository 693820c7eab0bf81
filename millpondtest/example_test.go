package millpondtest_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
)

func charge(*message.Message) error { return errors.New("bank is down") }

func TestAFailedOrderIsParkedAfterTwentyMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pond, err := millpondtest.New(millpond.Config{
			Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(5*time.Minute, 15*time.Minute)}},
		})
		require.NoError(t, err)
		defer pond.Close()
		sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
		require.NoError(t, err)
		router := message.NewDefaultRouter(nil)
		router.AddMiddleware(pond.Middleware)
		router.AddConsumerHandler("billing", "orders", sub, charge)
		go func() { _ = router.Run(t.Context()) }()
		<-router.Running()

		require.NoError(t, pond.Publisher().Publish("orders", message.NewMessage("order-1", nil)))
		time.Sleep(20*time.Minute + time.Second) // takes no real time

		parked := pond.Parked("orders")
		require.Len(t, parked, 1)
		require.Equal(t, "bank is down", parked[0].Reason)
	})
}

func Example() {
	outcomes := make(chan millpond.Outcome)
	pond, err := millpondtest.New(millpond.Config{
		Default:   millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(10 * time.Millisecond)}},
		OnOutcome: func(o millpond.Outcome) { outcomes <- o },
		Logger:    slog.New(slog.DiscardHandler),
	})
	if err != nil {
		panic(err)
	}
	defer pond.Close()
	sub, _ := pond.NewSubscriber(millpond.SubscriberConfig{})
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("billing", "orders", sub, charge)
	go func() { _ = router.Run(context.Background()) }()
	<-router.Running()

	_ = pond.Publisher().Publish("orders", message.NewMessage("order-1", nil))
	fmt.Println((<-outcomes).Kind, (<-outcomes).Kind, pond.Parked("orders")[0].Reason)
	// Output: retried parked bank is down
}
