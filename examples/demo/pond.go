package main

import (
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/millpondtest"
	"github.com/millpond-go/millpond/topology"
)

var (
	scheme         topology.Scheme
	errNoneIsThere = errors.New("the dead-letter queue is empty")
)

// pond is what the demo needs of RabbitMQ, or of its stand-in.
type pond struct {
	middleware message.HandlerMiddleware
	publisher  message.Publisher
	subscriber message.Subscriber
	// parked reads the first message in the dead-letter queue.
	parked func() (payload string, record delivery.Record, err error)
	close  func() error
}

func open(url, queue string, config millpond.Config) (*pond, error) {
	if url == "" {
		fmt.Println("AMQP_URL is not set, so this runs on millpondtest, a broker in memory.")
		return inMemory(queue, config)
	}
	fmt.Println("This runs on the RabbitMQ at AMQP_URL.")
	return onRabbitMQ(url, queue, config)
}

func inMemory(queue string, config millpond.Config) (*pond, error) {
	p, err := millpondtest.New(config)
	if err != nil {
		return nil, err
	}
	subscriber, err := p.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	parked := func() (string, delivery.Record, error) {
		all := p.Parked(queue)
		if len(all) == 0 {
			return "", delivery.Record{}, errNoneIsThere
		}
		return string(all[0].Message.Payload), all[0].Record, nil
	}
	return &pond{p.Middleware, p.Publisher(), subscriber, parked, p.Close}, nil
}

func onRabbitMQ(url, queue string, config millpond.Config) (*pond, error) {
	config.AMQP = amqp.NewDurableQueueConfig(url)
	p, err := millpond.New(config)
	if err != nil {
		return nil, err
	}
	subscriber, err := p.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	parked := func() (payload string, record delivery.Record, err error) {
		err = onChannel(url, func(channel *amqp091.Channel) error {
			d, found, err := channel.Get(scheme.DLQ(queue).Name, true)
			if err == nil && !found {
				return errNoneIsThere
			}
			payload = string(d.Body)
			record = delivery.ReadRecord(func(key string) string {
				text, _ := d.Headers[key].(string)
				return text
			})
			return err
		})
		return payload, record, err
	}
	cleanUp := func() error { return errors.Join(p.Close(), deleteQueues(url, queue)) }
	return &pond{p.Middleware, p.Publisher(), subscriber, parked, cleanUp}, nil
}

func deleteQueues(url, queue string) error {
	names := []string{queue, scheme.DLQ(queue).Name, scheme.Suspects(queue).Name, scheme.CrashCounter(queue).Name}
	for _, delay := range delays {
		names = append(names, scheme.Tier(queue, delay, 0).Name)
	}
	return onChannel(url, func(channel *amqp091.Channel) error {
		for _, name := range names {
			if _, err := channel.QueueDelete(name, false, false, false); err != nil {
				return err
			}
		}
		return nil
	})
}

func onChannel(url string, use func(*amqp091.Channel) error) error {
	conn, err := amqp091.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	return use(channel)
}
