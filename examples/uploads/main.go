// Uploads retries failed uploads on a priority queue that the service already has.
//
// An upload is retried after 5, 10, 15 and 20 minutes, at its own priority, and then parked
// in uploads.dlq. Try -speed 600.
package main

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
)

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	step := example.Scale(5 * time.Minute)
	pond, err := millpond.New(millpond.Config{
		AMQP:    existingConfig(url),
		Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(step, 2*step, 3*step, 4*step)}},
	})
	if err != nil {
		return err
	}
	defer pond.Close()

	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return err
	}
	if err := sub.SubscribeInitialize("upload"); err != nil {
		return err
	}
	err = pond.Publisher().Publish("upload", file("notes.txt", 1), file("corrupt.zip", 5), file("contract.pdf", 20))
	if err != nil {
		return err
	}

	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("uploader", "upload", sub, upload)
	return router.Run(ctx)
}

func upload(msg *message.Message) error {
	name, retries := string(msg.Payload), retry.Count(msg.Context())
	received, _ := rabbitmq.Received(msg.Context())
	slog.Info("uploading", "item", name, "retry", retries, "priority", received.Priority)
	if name == "corrupt.zip" || name == "contract.pdf" && retries < 2 {
		return errors.New("the file store refused it")
	}
	return nil
}

// existingConfig is what the service had before Millpond. Nothing in it changes.
func existingConfig(url string) amqp.Config {
	config := amqp.NewDurableTopicConfig(url, "files", "uploads")
	config.Exchange.Type, config.Exchange.Durable = "direct", true
	config.Queue.Arguments = amqp091.Table{"x-max-priority": 20}
	config.Consume.Qos.PrefetchCount = 1
	config.Marshaler = amqp.DefaultMarshaler{PostprocessPublishing: func(p amqp091.Publishing) amqp091.Publishing {
		text, _ := p.Headers["priority"].(string)
		if priority, err := strconv.ParseUint(text, 10, 8); err == nil {
			p.Priority = uint8(priority)
		}
		return p
	}}
	return config
}

func file(name string, priority int) *message.Message {
	msg := message.NewMessage(watermill.NewUUID(), []byte(name))
	msg.Metadata.Set("priority", strconv.Itoa(priority))
	return msg
}
