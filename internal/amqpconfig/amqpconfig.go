// Package amqpconfig checks and reads a watermill-amqp Config, alike for RabbitMQ and millpondtest.
package amqpconfig

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"

	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/topology"
)

const (
	defaultDrainTimeout = 10 * time.Second
	maxConcurrency      = 10_000
	// A quorum queue's own cap, which also bounds our memory when the config sets none.
	unlimitedPrefetch = 2000
)

// Or returns config, or the pond's own if config is unset.
func Or(config, own amqp.Config) amqp.Config {
	if config.Marshaler == nil && config.Exchange.GenerateName == nil && config.Queue.GenerateName == nil && config.Connection.AmqpURI == "" {
		return own
	}
	return config
}

// Settings checks a subscriber's config and fills in its defaults.
func Settings(config amqp.Config, concurrency, prefetch int, drainTimeout time.Duration) (scheduler.Settings, error) {
	err, prefetchCount := CheckSubscribing(config), config.Consume.Qos.PrefetchCount
	switch {
	case concurrency < 0 || concurrency > maxConcurrency:
		err = fmt.Errorf("field Concurrency is %d; use 1 to %d", concurrency, maxConcurrency)
	case prefetch < 0 || prefetch > math.MaxUint16:
		err = fmt.Errorf("field Prefetch is %d; use 1 to %d, or 0 for a window that follows the work", prefetch, math.MaxUint16)
	case drainTimeout < 0:
		err = fmt.Errorf("field DrainTimeout is %s; use a positive duration", drainTimeout)
	case prefetchCount < 0 || prefetchCount > math.MaxUint16:
		err = fmt.Errorf("AMQP.Consume.Qos.PrefetchCount is %d; use 0 to %d", prefetchCount, math.MaxUint16)
	}
	s := scheduler.Settings{
		Concurrency: max(concurrency, 1), Prefetch: prefetch, DrainTimeout: cmp.Or(drainTimeout, defaultDrainTimeout),
		DropNacked: config.Consume.NoRequeueOnNack, ExactPrefetch: prefetch > 0, Quorum: config.Queue.Arguments["x-queue-type"] == "quorum",
	}
	if config.Queue.Arguments["x-max-priority"] != nil {
		s.Unordered = fmt.Errorf("%w on a priority queue, where messages overtake each other; remove x-max-priority, or Order", scheduler.ErrNoOrder)
	} else if config.Queue.AutoDelete || config.Queue.Exclusive {
		s.Unordered = fmt.Errorf("%w on an auto-delete or exclusive queue, which goes with its messages when its owner stops; use a durable queue", scheduler.ErrNoOrder)
	}
	switch {
	case config.Queue.AutoDelete:
		s.Consumer = scheduler.Permanent
	case config.Consume.Exclusive || HasSingleActiveConsumer(config):
		s.Consumer = scheduler.Sole
	}
	switch {
	case s.Concurrency == 1:
		s.Prefetch = cmp.Or(prefetch, prefetchCount, unlimitedPrefetch)
	case s.Consumer != scheduler.Replaceable:
		s.Prefetch = cmp.Or(prefetch, max(prefetchCount, 2*s.Concurrency))
	}
	return s, err
}

// HasSingleActiveConsumer reports whether the queue feeds one consumer at a time.
func HasSingleActiveConsumer(config amqp.Config) bool {
	return config.Queue.Arguments["x-single-active-consumer"] == true
}

// CheckSubscribing says what config lacks for a subscriber.
func CheckSubscribing(config amqp.Config) error {
	return errors.Join(
		required(config.Queue.GenerateName != nil, "Queue.GenerateName"),
		required(config.Exchange.GenerateName != nil, "Exchange.GenerateName"),
		required(config.QueueBind.GenerateRoutingKey != nil, "QueueBind.GenerateRoutingKey"),
	)
}

// CheckPublishing says what is wrong with a publisher's config.
func CheckPublishing(config amqp.Config, timeout time.Duration) error {
	switch {
	case config.Publish.Immediate:
		return errors.New("AMQP.Publish.Immediate is set, which RabbitMQ does not support; unset it")
	case timeout < 0:
		return fmt.Errorf("field Timeout is %s; use a positive duration", timeout)
	}
	return errors.Join(
		required(config.Exchange.GenerateName != nil, "Exchange.GenerateName"),
		required(config.Publish.GenerateRoutingKey != nil, "Publish.GenerateRoutingKey"),
	)
}

func required(set bool, field string) error {
	if set {
		return nil
	}
	return fmt.Errorf("AMQP.%s is nil; start from a preset such as amqp.NewDurableQueueConfig", field)
}

// Source returns the queue and binding from which a topic is read.
func Source(config amqp.Config, topic string) (amqp.BuildTopologyParams, error) {
	params := amqp.BuildTopologyParams{
		Topic: topic, QueueName: config.Queue.GenerateName(topic),
		ExchangeName: config.Exchange.GenerateName(topic), RoutingKey: config.QueueBind.GenerateRoutingKey(topic),
	}
	return params, CheckSource(config, params)
}

// CheckSource says why a topic cannot be read from there.
func CheckSource(config amqp.Config, params amqp.BuildTopologyParams) error {
	if err := queuespec.CheckName(params.QueueName); err != nil {
		return fmt.Errorf("the queue name for topic %.60q is %w", params.Topic, err)
	}
	if config.Queue.Arguments["x-queue-type"] == "stream" {
		return fmt.Errorf("queue %q is a stream, where every reader would see a retry; use a quorum or classic queue", params.QueueName)
	}
	if params.ExchangeName == "" {
		return nil
	}
	if err := checkRoute(params.ExchangeName, params.RoutingKey); err != nil {
		return fmt.Errorf("subscribe to topic %.60q: %w", params.Topic, err)
	}
	return nil
}

// Destination returns where a topic is published to.
func Destination(config amqp.Config, topic string) (topology.Destination, error) {
	to := topology.Destination{Exchange: config.Exchange.GenerateName(topic), RoutingKey: config.Publish.GenerateRoutingKey(topic)}
	if err := checkRoute(to.Exchange, to.RoutingKey); err != nil {
		return to, fmt.Errorf("publish to topic %.60q: %w", topic, err)
	}
	return to, nil
}

func checkRoute(exchange, routingKey string) error {
	if exchange == "" {
		if err := queuespec.CheckName(routingKey); err != nil {
			return fmt.Errorf("there is no exchange, and the queue name is %w", err)
		}
	} else if err := queuespec.CheckName(exchange); err != nil {
		return fmt.Errorf("the exchange name is %w", err)
	}
	if len(routingKey) > queuespec.MaxName {
		return fmt.Errorf("the routing key is %d bytes long; the broker's limit is %d", len(routingKey), queuespec.MaxName)
	}
	return nil
}
