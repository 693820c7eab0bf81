package deadletter

import (
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

// holdingChannel holds messages until they are removed or it closes. The broker closes it once
// it has held one past the consumer timeout.
type holdingChannel struct {
	*amqp091.Channel
	closes chan *amqp091.Error
	reason *amqp091.Error
}

func openHoldingChannel(conn *amqp091.Connection) (*holdingChannel, error) {
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	return &holdingChannel{Channel: ch, closes: ch.NotifyClose(make(chan *amqp091.Error, 1))}, ch.Tx()
}

// removeGone removes the messages of a page that are marked as gone.
func (c *holdingChannel) removeGone(page []amqp091.Delivery, gone []bool, noneEarlier bool) error {
	var removed []amqp091.Delivery
	for i := range page {
		if gone[i] {
			removed = append(removed, page[i])
		}
	}
	if len(removed) == 0 {
		return nil
	}
	return c.remove(removed, noneEarlier && len(removed) == len(page))
}

// remove acks in a transaction. A bare ack has no answer, so it could not be told from one
// that came just after the consumer timeout. If the channel holds no earlier message, one ack does for all.
func (c *holdingChannel) remove(messages []amqp091.Delivery, noneEarlier bool) error {
	if noneEarlier {
		messages = messages[len(messages)-1:]
	}
	for i := range messages {
		if err := c.Ack(messages[i].DeliveryTag, noneEarlier); err != nil {
			return err
		}
	}
	return c.TxCommit()
}

// whyClosed is nil unless the broker or the network closed the channel.
func (c *holdingChannel) whyClosed() *amqp091.Error {
	if c.reason == nil && c.IsClosed() {
		c.reason = <-c.closes
	}
	return c.reason
}

// holdingConsumer lasts as long as its reader, on a channel of its own. It holds one message, so it is sent no more.
type holdingConsumer struct {
	tag        string
	ch         *holdingChannel
	deliveries <-chan amqp091.Delivery // nil unless it is consuming
	held       uint64                  // its message's delivery tag, or 0
	gone       *amqp091.Delivery       // its message, if that is to be removed; the ack is put off, since it brings another
}

func (c *holdingConsumer) wantsMessage() bool { return c.deliveries == nil || c.gone != nil }

// advance has the broker send it a message.
func (c *holdingConsumer) advance(queue string) (err error) {
	if c.deliveries == nil {
		c.deliveries, err = link.Consume(c.ch.Channel, queue, c.tag, 1)
		return err
	}
	return c.settle()
}

func (c *holdingConsumer) settle() error {
	if c.gone == nil {
		return nil
	}
	if err := c.ch.remove([]amqp091.Delivery{*c.gone}, true); err != nil {
		return err
	}
	c.held, c.gone = 0, nil
	return nil
}

// ended reports that it lost its message: RabbitMQ 4.3 cancels a consumer that times out, where earlier versions close its channel.
func (c *holdingConsumer) ended() bool {
	if c.held == 0 {
		return false
	}
	select {
	case <-c.deliveries: // it is sent no other message, so this is the end
		return true
	default:
		return false
	}
}

// cancel ends the consumer. A message that is not gone stays with the channel.
func (c *holdingConsumer) cancel() error {
	if c.deliveries == nil {
		return nil
	}
	c.deliveries = nil
	if err := c.ch.Cancel(c.tag, false); err != nil {
		return err
	}
	return c.settle()
}
