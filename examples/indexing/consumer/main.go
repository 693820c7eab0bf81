// Consumer applies each catalog event to a search index, once in effect and in each document's order.
//
// A save that fails holds up its own document and no other, so its retry cannot bring back a
// document that was removed later. The Redis at REDIS_URL keeps that order, and deduplicates for
// 1,000 seconds. If the consumer is killed halfway through an event, the claim lapses and the event
// runs again. SEARCH_URL is an index with Elasticsearch's document API; without one, the events are only logged.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/indexing"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/redisorder"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
)

func main() { example.Main(run) }

func run(ctx context.Context, amqpURL string) error {
	options, err := redis.ParseURL(os.Getenv("REDIS_URL"))
	if err != nil {
		return fmt.Errorf("REDIS_URL: %w", err)
	}
	client := redis.NewClient(options)
	defer client.Close()

	pond, err := millpond.New(millpond.Config{
		AMQP: indexing.AMQP(amqpURL),
		Default: millpond.Policy{
			Order: order.Config{Key: order.ByFunc(document), Store: redisorder.New(client)},
			Dedup: dedup.Config{
				Store:  redisstore.New(client),
				Key:    dedup.ByHeader(indexing.CorrelationHeader),
				Window: example.Scale(1000 * time.Second),
				Lease:  example.Scale(30 * time.Second),
			},
		},
		OnOutcome: func(outcome millpond.Outcome) {
			if outcome.Kind == delivery.Handled || outcome.Kind == delivery.Duplicate {
				slog.Info(string(outcome.Kind), "item", string(outcome.Message.Payload))
			}
		},
	})
	if err != nil {
		return err
	}
	defer pond.Close()

	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 16})
	if err != nil {
		return err
	}
	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("indexer", "product.*", sub, index)
	return router.Run(ctx)
}

// document returns no key for an event that cannot be read, which index then parks.
func document(msg *message.Message) string {
	var event indexing.Event
	_ = json.Unmarshal(msg.Payload, &event)
	return event.Product
}

func index(msg *message.Message) error {
	var event indexing.Event
	if err := json.Unmarshal(msg.Payload, &event); err != nil {
		return retry.Permanent(err)
	}
	searchURL := os.Getenv("SEARCH_URL")
	if searchURL == "" {
		return nil
	}
	method, body := http.MethodPut, string(msg.Payload)
	if received, _ := rabbitmq.Received(msg.Context()); received.RoutingKey == indexing.Remove {
		method, body = http.MethodDelete, ""
	}
	address := searchURL + "/_doc/" + url.PathEscape(event.Product)
	request, err := http.NewRequestWithContext(msg.Context(), method, address, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()

	alreadyGone := response.StatusCode == http.StatusNotFound && method == http.MethodDelete
	if response.StatusCode >= http.StatusMultipleChoices && !alreadyGone {
		return fmt.Errorf("the index answered %s", response.Status)
	}
	return nil
}
