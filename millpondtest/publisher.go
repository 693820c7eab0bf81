package millpondtest

import (
	"maps"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

type publisher struct {
	pond            *Pond
	amqp            amqp.Config
	allowUnroutable bool
}

// Publisher returns a publisher that honours Watermill's delay metadata. As on RabbitMQ,
// a message that no queue takes is an error.
func (p *Pond) Publisher() message.Publisher { return &publisher{pond: p, amqp: p.amqp} }

// NewPublisher returns a publisher with other settings, or for another amqp.Config.
func (p *Pond) NewPublisher(config millpond.PublisherConfig) (message.Publisher, error) {
	return &publisher{pond: p, amqp: orElse(config.AMQP, p.amqp), allowUnroutable: config.AllowUnroutable}, nil
}

func (p *publisher) Publish(topic string, messages ...*message.Message) error {
	exchange := p.amqp.Exchange.GenerateName(topic)
	for _, msg := range messages {
		delivery.Stamp(topic, msg)
		wait, msg, err := delivery.TakeDelay(msg)
		if err != nil {
			return err
		}
		s := stored{msg: stored{msg: msg}.clone(), routingKey: p.amqp.Publish.GenerateRoutingKey(topic)}
		s.headers = maps.Clone(s.msg.Metadata)
		maps.DeleteFunc(s.msg.Metadata, func(key, _ string) bool { return delivery.IsBookkeeping(key) })
		if wait > 0 {
			p.pond.after(wait, func() { _ = p.pond.route(exchange, s) })
		} else if err := p.pond.route(exchange, s); err != nil && !p.allowUnroutable {
			return err
		}
	}
	return nil
}

func (p *publisher) Close() error { return nil }
