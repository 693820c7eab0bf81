package deadletter

import amqp091 "github.com/rabbitmq/amqp091-go"

// pin is a consumer that lasts, on a channel of its own. It holds one message, so it is sent no more.
type pin struct {
	tag        string
	ch         *amqp091.Channel
	deliveries <-chan amqp091.Delivery // nil unless it is consuming
	held       uint64                  // its message's delivery tag, or 0
	gone       bool                    // the ack is put off, since it brings another message
}

func (p *pin) wantsMessage() bool { return p.deliveries == nil || p.gone }

// advance has the broker send the pin a message.
func (p *pin) advance(queue string) (err error) {
	if p.deliveries == nil {
		p.deliveries, err = consume(p.ch, queue, p.tag, 1)
		return err
	}
	return p.settle()
}

func (p *pin) settle() error {
	if !p.gone {
		return nil
	}
	tag := p.held
	p.held, p.gone = 0, false
	return p.ch.Ack(tag, false)
}

// cancel ends the consumer. A message that is not gone stays with the channel.
func (p *pin) cancel() error {
	if p.deliveries == nil {
		return nil
	}
	p.deliveries = nil
	if err := p.ch.Cancel(p.tag, false); err != nil {
		return err
	}
	return p.settle()
}

func consume(ch *amqp091.Channel, queue, tag string, prefetch int) (<-chan amqp091.Delivery, error) {
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	return ch.Consume(queue, tag, false, false, false, false, nil)
}
