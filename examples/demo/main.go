// Demo shows a message that is retried, a duplicate that is skipped and a message that is parked.
//
// It runs on AMQP_URL, in queues of its own that it deletes afterwards, or else in memory.
// It exits with an error unless it saw all three.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

var delays = []time.Duration{time.Second, 2 * time.Second}

const (
	flaky   = "order-1"
	doubled = "order-2"
	broken  = "order-3"
)

var errDeclined = errors.New("card declined")

func bill(msg *message.Message) error {
	switch order := string(msg.Payload); {
	case order == flaky && retry.Count(msg.Context()) < len(delays):
		return errors.New("bank timed out")
	case order == broken:
		return errDeclined
	}
	return nil
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()

	queue := "demo-" + watermill.NewShortUUID()[:6]
	outcomes := make(chan millpond.Outcome, 100)
	pond, err := open(os.Getenv("AMQP_URL"), queue, millpond.Config{
		Default: millpond.Policy{
			Retry: retry.Config{Backoff: retry.Steps(delays...)},
			// This queue gets one message for each order, so a second with its correlation ID is a resend.
			Dedup: dedup.Config{Store: dedup.NewMemoryStore(0), Key: dedup.ByCorrelationID},
		},
		OnOutcome: func(outcome millpond.Outcome) { outcomes <- outcome },
		Logger:    slog.New(slog.DiscardHandler), // the narration says it all
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pond.close()) }()

	router := message.NewDefaultRouter(watermill.NopLogger{})
	router.AddMiddleware(pond.middleware)
	router.AddConsumerHandler("billing", queue, pond.subscriber, bill)
	stopped := make(chan error, 1)
	go func() { stopped <- router.Run(ctx) }()
	select {
	case <-router.Running():
		defer router.Close()
	case err := <-stopped:
		return err
	}

	fmt.Printf("One handler reads queue %s, and retries after %s and %s.\n\n", queue, delays[0], delays[1])
	fmt.Printf("  %s fails twice, then works\n  %s is sent twice, with two message IDs and one correlation ID\n  %s always fails\n\n", flaky, doubled, broken)
	fmt.Print("The dedup key is ByCorrelationID, since this queue gets one message for each order.\n",
		"Where a queue gets several with one correlation ID, keep the default key.\n\n")
	for _, order := range []string{flaky, doubled, doubled, broken} {
		msg := message.NewMessage(watermill.NewUUID(), []byte(order))
		middleware.SetCorrelationID(order, msg)
		if err := pond.publisher.Publish(queue, msg); err != nil {
			return err
		}
	}
	if err := narrate(ctx, outcomes, map[string][]delivery.Kind{
		flaky:   {delivery.Retried, delivery.Retried, delivery.Handled},
		doubled: {delivery.Handled, delivery.Duplicate},
		broken:  {delivery.Retried, delivery.Retried, delivery.Parked},
	}); err != nil {
		return err
	}
	return showParked(pond, queue)
}

// narrate prints outcomes until each order has had those that are expected of it, in turn.
func narrate(ctx context.Context, outcomes <-chan millpond.Outcome, expected map[string][]delivery.Kind) error {
	start := time.Now()
	for len(expected) > 0 {
		var outcome millpond.Outcome
		select {
		case outcome = <-outcomes:
		case <-ctx.Done():
			return fmt.Errorf("still waiting for %v: %w", expected, context.Cause(ctx))
		}
		order := string(outcome.Message.Payload)
		fmt.Printf("%5.1fs  %s  %s\n", time.Since(start).Seconds(), order, describe(outcome))
		if outcome.Kind == delivery.PutOff {
			continue // A duplicate that catches up with its original waits for it.
		}
		if slices.Index(expected[order], outcome.Kind) != 0 {
			return fmt.Errorf("%s was %s; expected %v", order, outcome.Kind, expected[order])
		}
		if expected[order] = expected[order][1:]; len(expected[order]) == 0 {
			delete(expected, order)
		}
	}
	return nil
}

func describe(o millpond.Outcome) string {
	switch o.Kind {
	case delivery.Retried:
		return fmt.Sprintf("failed (%v): waits %s in the broker for retry %d", o.Err, o.Delay, o.Retry+1)
	case delivery.Handled:
		return fmt.Sprintf("handled on call %d", o.Retry+1)
	case delivery.Duplicate:
		return "skipped: a duplicate, by its correlation ID"
	case delivery.Parked:
		return fmt.Sprintf("parked after %d retries", o.Retry)
	}
	return fmt.Sprintf("%s (%v)", o.Kind, o.Err)
}

func showParked(pond *pond, queue string) error {
	order, record, err := pond.parked()
	if err != nil {
		return err
	}
	fmt.Printf("\n%s holds %s, with its story:\n", scheme.DLQ(queue).Name, order)
	fmt.Printf("  reason   %s\n  handler  %s\n  retries  %d\n", record.Reason, record.Handler, record.Retries)
	if order != broken || record.Reason != errDeclined.Error() {
		return fmt.Errorf("expected %s to be parked for %q", broken, errDeclined.Error())
	}
	fmt.Println("\nNothing was lost, and no waiting message held up another.")
	return nil
}
