// Producer announces changes to a catalog, and sends again what the broker did not take.
//
// Start it before the consumer has made its queue to see a publish that is unroutable.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/indexing"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/rabbitmq"
)

const maxResends = 300

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	pond, err := millpond.New(millpond.Config{AMQP: indexing.AMQP(url)})
	if err != nil {
		return err
	}
	defer pond.Close()

	err = send(ctx, pond.Publisher(), indexing.Save, indexing.Event{Product: "kettle", Version: 1}, indexing.Event{Product: "teapot", Version: 1})
	if err != nil {
		return err
	}
	return send(ctx, pond.Publisher(), indexing.Remove, indexing.Event{Product: "kettle", Version: 2})
}

func send(ctx context.Context, publisher message.Publisher, key string, events ...indexing.Event) error {
	var pending []*message.Message
	for _, event := range events {
		payload, err := json.Marshal(event)
		if err != nil {
			return err
		}
		msg := message.NewMessageWithContext(ctx, watermill.NewUUID(), payload)
		// A resend keeps its ID, so it is harmless even if the first one did arrive.
		msg.Metadata.Set(indexing.CorrelationHeader, msg.UUID)
		pending = append(pending, msg)
	}

	for resends := 0; ; resends++ {
		err := publisher.Publish(key, pending...)
		refusal, ok := errors.AsType[*rabbitmq.PublishError](err)
		if !ok || resends == maxResends {
			return err
		}
		pending = nil
		for _, failure := range refusal.Failed {
			slog.Warn(verdict(failure.Err), "item", string(failure.Message.Payload), "reason", failure.Err)
			pending = append(pending, failure.Message)
		}
		select {
		case <-time.After(example.Scale(2 * time.Second)):
		case <-ctx.Done():
			return err
		}
	}
}

func verdict(err error) string {
	switch {
	case errors.Is(err, rabbitmq.ErrUnroutable):
		return "unroutable"
	case errors.Is(err, rabbitmq.ErrRefused):
		return "nacked"
	}
	return "unconfirmed"
}
