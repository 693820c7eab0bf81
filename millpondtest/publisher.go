package millpondtest

import (
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
)

type publisher struct {
	pond   *Pond
	config millpond.PublisherConfig
}

// Publisher returns a publisher that honours Watermill's delay metadata. As on RabbitMQ,
// a message that no queue takes is an error, or is parked if a handler returned it.
func (p *Pond) Publisher() message.Publisher {
	return delivery.StampCauses(publisher{p, millpond.PublisherConfig{AMQP: p.amqp}})
}

// NewPublisher returns a publisher with other settings, or for another amqp.Config.
func (p *Pond) NewPublisher(config millpond.PublisherConfig) (message.Publisher, error) {
	config.AMQP = amqpconfig.Or(config.AMQP, p.amqp)
	if err := amqpconfig.CheckPublishing(config.AMQP, config.Timeout); err != nil {
		return nil, fmt.Errorf("millpond: %w", err)
	}
	return delivery.StampCauses(publisher{p, config}), nil
}

func (p publisher) Publish(topic string, messages ...*message.Message) error {
	to, err := amqpconfig.Destination(p.config.AMQP, topic)
	if err != nil && len(messages) > 0 {
		return err
	}
	waits, batch := make([]time.Duration, len(messages)), make([]stored, len(messages))
	for i, msg := range messages {
		var sent *message.Message
		if waits[i], sent, err = scheduler.TakeDelay(msg); err != nil {
			return fmt.Errorf("publish message %.60q to topic %q: %w", msg.UUID, topic, err)
		}
		batch[i] = stored{msg: clone(sent), exchange: to.Exchange, routingKey: to.RoutingKey}
		if waits[i] != 0 {
			batch[i].msg.Metadata[header.Schedule] = p.pond.policies.Schedules("", topic, messages[i:i+1])[0]
		}
	}
	var failed []rabbitmq.PublishFailure
	for i, s := range batch {
		if err := p.send(topic, messages[i], s, waits[i]); err != nil {
			failed = append(failed, rabbitmq.PublishFailure{Message: messages[i], Err: err})
		}
	}
	if failed != nil {
		return &rabbitmq.PublishError{Topic: topic, Failed: failed}
	}
	return nil
}

func (p publisher) send(topic string, msg *message.Message, s stored, wait time.Duration) error {
	if p.pond.openCtx.Err() != nil {
		return errClosed
	}
	if wait > 0 {
		p.pond.after(wait, func() { _ = p.pond.route(s) })
		return nil
	}
	err := p.pond.route(s)
	switch {
	case err == nil || p.config.AllowUnroutable:
		return nil
	case scheduler.OutputOf(msg) == nil && !p.config.ParkUndeliverable:
		return err
	}
	sub := &scheduler.Subscription{Queue: p.pond.catchAll, OnOutcome: p.pond.policies.Report}
	if d := scheduler.From(msg.Context()); d != nil && d.Broker != nil {
		sub = d.Subscription
	}
	return sub.ParkOutput(topic, msg, err, func(record delivery.Record) error {
		p.pond.park(sub.Queue, s, record, true)
		return nil
	})
}

func (publisher) Close() error { return nil }
