package rabbitmq

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/ticket"
)

const answerTimeout = 5 * time.Second

var errOwnerQueueGone = errors.New("the queue that marks the owner was deleted")

// An ordered queue's owner consumes its command queue, on the connection that has its deliveries.
// So that queue has a consumer for as long as an instance may have messages in hand.

func (c *channel) Vacant(ctx context.Context, ordered bool) (bool, error) {
	if ordered {
		commands := layout.Of(c.client.config.Scheme).OrderCommands(c.queue.name)
		if _, err := c.client.declarer.queues(ctx, c.opened, commands); err != nil {
			return false, err
		}
		if queue, err := inspect(ctx, c.conn, commands.Name); err != nil || queue.Consumers > 0 {
			return false, err
		}
	}
	queue, err := inspect(ctx, c.conn, c.queue.name)
	return err == nil && queue.Consumers == 0, err
}

func (c *channel) Ownership(ctx context.Context) (scheduler.Ownership, error) {
	switch queue, err := inspect(ctx, c.conn, layout.Of(c.client.config.Scheme).OrderCommands(c.queue.name).Name); {
	case link.HasCode(err, amqp091.NotFound), link.HasCode(err, amqp091.AccessRefused):
		return scheduler.NeverOrdered, nil
	case queue.Consumers > 0:
		return scheduler.Owned, nil
	default:
		return scheduler.Unowned, err
	}
}

func (c *channel) Own(ctx context.Context) error {
	name := layout.Of(c.client.config.Scheme).OrderCommands(c.queue.name).Name
	commands, err := link.Await(ctx, func() (<-chan amqp091.Delivery, error) {
		ch, err := c.conn.Channel()
		if err != nil {
			return nil, err
		}
		context.AfterFunc(c.closed, func() { _ = ch.Close() })
		if err := ch.Qos(1, 0, false); err != nil {
			return nil, err
		}
		return ch.Consume(name, "", false, false, false, false, nil)
	})
	if err != nil {
		return err
	}
	// A quorum queue that is slow to answer says that it has no consumer, so only now is the count sure.
	for {
		switch queue, err := inspect(ctx, c.conn, name); {
		case err != nil:
			return err
		case queue.Consumers == 1:
			go c.serveCommands(commands)
			return nil
		case queue.Consumers > 1:
			return scheduler.ErrStandby
		}
		if err := scheduler.Sleep(ctx, 50*time.Millisecond); err != nil {
			return err
		}
	}
}

func (c *channel) serveCommands(commands <-chan amqp091.Delivery) {
	for d := range commands {
		var command ticket.Command
		if json.Unmarshal(d.Body, &command) == nil {
			answer, err := c.session.Command(command)
			if err != nil {
				return // it is left for the next owner
			}
			c.answer(d, answer)
		}
		_ = d.Ack(false)
	}
	if !c.conn.IsClosed() {
		c.session.Lose(errOwnerQueueGone)
	}
}

func (c *channel) answer(to amqp091.Delivery, answer ticket.Answer) {
	body, err := json.Marshal(answer)
	if to.ReplyTo == "" || err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(c.session.Context(), answerTimeout)
	defer cancel()
	c.client.sender.Send(ctx, confirm.Message{RoutingKey: to.ReplyTo, AllowUnroutable: true, Publishing: amqp091.Publishing{Body: body}})
}
