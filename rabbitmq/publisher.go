package rabbitmq

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

const defaultPublishTimeout = 30 * time.Second

// PublisherConfig sets up a [Publisher].
type PublisherConfig struct {
	// AMQP gives the exchange, routing key and marshaler. In a pond, zero means the pond's own.
	// Every publish is confirmed, so its Mandatory, ConfirmDelivery, Transactional and
	// ChannelPoolSize are not used.
	AMQP amqp.Config
	// AllowUnroutable lets the broker drop a message that no queue takes, as on a fanout
	// with no subscribers yet. For a delayed message, that is decided when it is due.
	AllowUnroutable bool
	// ParkUndeliverable parks a message that no queue takes, or that the broker rejects for good,
	// and counts it as sent. It is for an outbox's forwarder, which one such message would stop.
	ParkUndeliverable bool
	// Timeout bounds one call of Publish, reconnecting included. Zero means 30s.
	Timeout time.Duration
}

// Publisher is a message.Publisher whose success means confirmed and routed.
// It is safe for concurrent use, and concurrent calls share their round trips.
type Publisher struct {
	client    *Client
	config    PublisherConfig
	marshaler Marshaler
	exchanges declarationCache
}

// NewPublisher returns a publisher on the client's connection, whatever config.AMQP.Connection says.
func (c *Client) NewPublisher(config PublisherConfig) (*Publisher, error) {
	if err := amqpconfig.CheckPublishing(config.AMQP, config.Timeout); err != nil {
		return nil, err
	}
	config.Timeout = cmp.Or(config.Timeout, defaultPublishTimeout)
	return &Publisher{client: c, config: config, marshaler: lossless(config.AMQP.Marshaler)}, nil
}

func topologyBuilder(config amqp.Config) amqp.TopologyBuilder {
	if config.TopologyBuilder == nil {
		return &amqp.DefaultTopologyBuilder{}
	}
	return config.TopologyBuilder
}

// Publish sends the messages in order, and returns once the broker has them all in a queue.
// A message with Watermill's delay metadata or context waits in the broker first.
//
// If any message is invalid, none is sent. Otherwise a [PublishError] names those that
// failed; the rest arrived. The first message's context can end the wait early, unless it
// had ended before the call.
//
// An output that a handler returned does not fail like that. It is sent again while the broker
// refuses it, and is parked in the handler's DLQ if no queue takes it.
func (p *Publisher) Publish(topic string, messages ...*message.Message) error {
	return delivery.StampCauses(stamped{p}).Publish(topic, messages...)
}

// stamped publishes messages that have their origin stamps.
type stamped struct{ *Publisher }

func (p stamped) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	to, err := amqpconfig.Destination(p.config.AMQP, topic)
	if err != nil {
		return err
	}
	to.AllowUnroutable = p.config.AllowUnroutable
	batch, err := p.addressAll(topic, to, messages)
	if err != nil {
		return err
	}

	ctx := messages[0].Context()
	if ctx.Err() != nil { // as Timeout leaves it on a handler's output
		ctx = context.WithoutCancel(ctx)
	}
	var failed []PublishFailure
	began := time.Now()
	for i, err := range p.send(ctx, batch...) {
		if err != nil {
			err = p.rescue(ctx, &failedPublish{topic, to, messages[i], batch[i], err, began})
		}
		if err != nil {
			failed = append(failed, PublishFailure{Message: messages[i], Err: err})
		}
	}
	if failed != nil {
		return &PublishError{Topic: topic, Failed: failed}
	}
	return nil
}

func (p *Publisher) rescue(ctx context.Context, f *failedPublish) error {
	if d := scheduler.OutputOf(f.msg); d != nil {
		return p.keepOutput(d, f)
	}
	if p.config.ParkUndeliverable && isFinal(f.err) && p.park(ctx, f) == nil {
		return nil
	}
	return f.err
}

func (p *Publisher) send(ctx context.Context, batch ...outgoing) []error {
	ctx, cancel := context.WithTimeout(ctx, p.config.Timeout)
	defer cancel()
	return p.client.store(ctx, batch...)
}

// marshal also returns how long the message is to be delayed.
func (p *Publisher) marshal(msg *message.Message) (time.Duration, amqp091.Publishing, error) {
	wait, msg, err := scheduler.TakeDelay(msg)
	if err != nil {
		return 0, amqp091.Publishing{}, err
	}
	publishing, err := p.marshaler.Marshal(msg)
	if err != nil {
		err = fmt.Errorf("marshal: %w", err)
	}
	return wait, publishing, err
}

func (p *Publisher) addressAll(topic string, to topology.Destination, messages []*message.Message) ([]outgoing, error) {
	batch := make([]outgoing, len(messages))
	var delayed []*message.Message
	var delayedHeaders []amqp091.Table
	for i, msg := range messages {
		wait, publishing, err := p.marshal(msg)
		if err == nil {
			batch[i], err = p.address(to, wait, publishing)
		}
		if err != nil {
			return nil, fmt.Errorf("publish message %.60q to topic %q: %w", msg.UUID, topic, err)
		}
		if wait != 0 && p.client.pond.Schedules != nil { // one that is overdue may replace a cancelled one too
			if batch[i].Headers == nil {
				batch[i].Headers = amqp091.Table{}
			}
			delayed, delayedHeaders = append(delayed, msg), append(delayedHeaders, batch[i].Headers)
		}
	}
	if len(delayed) > 0 {
		for i, schedule := range p.client.pond.Schedules(p.client.control.VHost(), topic, delayed) {
			delayedHeaders[i][header.Schedule] = schedule
		}
	}
	return batch, nil
}

func (p *Publisher) address(to topology.Destination, wait time.Duration, publishing amqp091.Publishing) (outgoing, error) {
	budget := wire.NewBudget(p.client.frameSize)
	if _, isCopy := publishing.Headers[wire.HeaderRoutingKey]; isCopy {
		budget = wire.WaitingBudget(p.client.frameSize)
	}
	if err := wire.Check(publishing, budget); err != nil {
		return outgoing{}, err
	}

	out := outgoing{Exchange: to.Exchange, RoutingKey: to.RoutingKey, AllowUnroutable: to.AllowUnroutable, Publishing: publishing}
	if wait > 0 {
		var err error
		if out, err = p.client.downLadder(wait, to, wire.Detach(publishing, to.Exchange, to.RoutingKey)); err != nil {
			return outgoing{}, err
		}
	}
	if declareRoute := out.declare; to.Exchange != "" {
		out.declare = func(ctx context.Context, since time.Time) (declarations, error) {
			if err := p.declareExchange(ctx, since, to.Exchange); err != nil || declareRoute == nil {
				return nil, err
			}
			return declareRoute(ctx, since)
		}
		out.mayBeUnroutable = declareRoute == nil
	}
	return out, nil
}

func (p *Publisher) declareExchange(ctx context.Context, since time.Time, name string) error {
	err := p.client.declarer.exchange(ctx, &p.exchanges, name, since, func(conn *amqp091.Connection) error {
		err := link.OnChannel(conn, func(ch *amqp091.Channel) error {
			return topologyBuilder(p.config.AMQP).ExchangeDeclare(ch, name, p.config.AMQP)
		})
		if link.HasCode(err, amqp091.AccessRefused) {
			return nil // a login that may not declare can still publish, and a missing exchange shows then
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("declare exchange %q: %w", name, err)
	}
	return nil
}

// Close does nothing, since the router closes a handler's publisher while other handlers
// still need it. The publisher ends with its client or pond.
func (p *Publisher) Close() error { return nil }
