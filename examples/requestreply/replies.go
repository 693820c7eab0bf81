package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/requestreply"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// newBackend gives each request a reply queue, which goes when its caller stops listening.
func newBackend(pond *millpond.Pond, url string, timeout time.Duration) (requestreply.Backend[quote], error) {
	config := amqp.NewNonDurableQueueConfig(url)
	config.Queue.Exclusive, config.Queue.AutoDelete = true, true
	subscriber, err := pond.NewSubscriber(millpond.SubscriberConfig{AMQP: config})
	if err != nil {
		return nil, err
	}
	publisher, err := pond.NewPublisher(millpond.PublisherConfig{AMQP: config, AllowUnroutable: true})
	if err != nil {
		return nil, err
	}

	return requestreply.NewPubSubBackend(requestreply.PubSubBackendConfig{
		Publisher: publisher,
		SubscriberConstructor: func(requestreply.PubSubBackendSubscribeParams) (message.Subscriber, error) {
			return subscriber, nil // so that all requests share a connection
		},
		GenerateSubscribeTopic: func(params requestreply.PubSubBackendSubscribeParams) (string, error) {
			return "replies." + string(params.OperationID), nil
		},
		GeneratePublishTopic: func(params requestreply.PubSubBackendPublishParams) (string, error) {
			return "replies." + string(params.OperationID), nil
		},
		ListenForReplyTimeout: &timeout,
		AckCommandErrors:      true, // a command that has been answered is over
		ReplyPublishErrorHandler: func(topic string, _ *message.Message, err error) error {
			slog.Warn("cannot send a reply", "topic", topic, "error", err)
			return nil // an error would run the command again
		},
	}, requestreply.BackendPubsubJSONMarshaler[quote]{})
}

// finalReplies keeps a failure from the caller until no retry is left.
type finalReplies struct{ requestreply.Backend[quote] }

type processed = requestreply.BackendOnCommandProcessedParams[quote]

func (r *finalReplies) OnCommandProcessed(ctx context.Context, params processed) error {
	if params.HandleErr != nil {
		return params.HandleErr // for the retry policy
	}
	return r.Backend.OnCommandProcessed(ctx, params)
}

// onOutcome is the pond's hook. It answers a command that has been parked, even for a panic.
func (r *finalReplies) onOutcome(outcome millpond.Outcome) {
	if outcome.Kind != delivery.Parked || outcome.Queue != requestQueue {
		return
	}
	failure := processed{CommandMessage: outcome.Message, HandleErr: outcome.Err}
	if err := r.Backend.OnCommandProcessed(context.Background(), failure); err != nil {
		slog.Warn("cannot answer a parked command", "error", err)
	}
}
