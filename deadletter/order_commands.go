package deadletter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/topology"
)

const (
	answerTimeout = 10 * time.Second
	directReplyTo = "amq.rabbitmq.reply-to"
)

// ask sends a command to the queue's owner, and returns its answer.
func (o *Order) ask(ctx context.Context, command ticket.Command) (answer ticket.Answer, err error) {
	b, err := o.client.connect()
	if err != nil {
		return answer, err
	}
	if err := o.checkOwner(ctx); err != nil {
		return answer, err
	}
	asking, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	answers := make(chan []byte, 1)
	err = b.writes.OnChannel(asking, func(ch *amqp091.Channel) error {
		closes := ch.NotifyClose(make(chan *amqp091.Error, 1))
		replies, err := ch.Consume(directReplyTo, "", true, false, false, false, nil)
		if err != nil {
			return err
		}
		question := o.message(command)
		if question.ReplyTo = directReplyTo; command.GiveUp == nil { // of no use once we have stopped waiting
			question.Expiration = strconv.FormatInt(answerTimeout.Milliseconds(), 10)
		}
		if err := ch.Publish("", question.RoutingKey, false, false, question.Publishing); err != nil {
			return err
		}
		select {
		case reply, open := <-replies:
			if answers <- reply.Body; open {
				return nil
			}
			if why := <-closes; why != nil {
				return why
			}
			return amqp091.ErrClosed
		case <-asking.Done():
			return asking.Err()
		}
	})
	switch {
	case err == nil:
		err = json.Unmarshal(<-answers, &answer)
	case ctx.Err() == nil && asking.Err() != nil && b.writes.Alarmed():
		err = errors.New("the broker is short of memory or disk, and takes no messages")
	case ctx.Err() == nil && asking.Err() != nil:
		return answer, fmt.Errorf("queue %q %w that answers within %s; it may be frozen, or its order store may be down", o.queue, ErrNoOwner, answerTimeout)
	}
	if err != nil {
		return answer, fmt.Errorf("ask the owner of queue %q: %w", o.queue, err)
	}
	return answer, nil
}

func (o *Order) message(command ticket.Command) confirm.Message {
	body, _ := json.Marshal(command) // it has nothing that can fail
	return confirm.Message{
		RoutingKey:  layout.Of(o.client.config.Scheme).OrderCommands(o.queue).Name,
		ContentType: "application/json", DeliveryMode: amqp091.Persistent, Body: body,
	}
}

// checkOwner goes by the command queue, which the owner consumes.
func (o *Order) checkOwner(ctx context.Context) error {
	if err := queuespec.CheckName(o.queue); err != nil {
		return fmt.Errorf("the queue's name is %w", err)
	}
	conn, err := o.client.conn(ctx)
	if err != nil {
		return err
	}
	want := layout.Of(o.client.config.Scheme).OrderCommands(o.queue)
	name := want.Name
	counting, cancel := context.WithTimeout(ctx, recountTimeout)
	defer cancel()
	commands, err := link.Await(counting, func() (q amqp091.Queue, err error) {
		err = link.OnChannel(conn, func(ch *amqp091.Channel) error {
			q, err = countQueue(ch, name, recountTimeout)
			return err
		})
		if err == nil { // a command must never land in a work queue that happens to have the name
			err = topology.Verify(conn, topology.Plan{Queues: []topology.Queue{want}})
		}
		return q, err
	})
	switch {
	case errors.Is(err, topology.ErrMissing):
		if err := o.client.exists(ctx, o.queue); err != nil {
			return err
		}
		return fmt.Errorf("queue %q %w: there is no %q, so no instance with Policy.Order has read it", o.queue, ErrNotOrdered, name)
	case errors.Is(err, topology.ErrDrift):
		return fmt.Errorf("queue %q %w: %q is not a command queue of Millpond's", o.queue, ErrNotOrdered, name)
	case errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil:
		return fmt.Errorf("queue %q %w", name, ErrStalled)
	case err == nil && commands.Consumers == 0:
		return fmt.Errorf("queue %q %w now: no instance is running, or all are paused or taking over, or order has been turned off", o.queue, ErrNoOwner)
	}
	return err
}

// lookUp returns those of the keys that are blocked.
func (o *Order) lookUp(ctx context.Context, keys []string) (map[string]BlockedKey, error) {
	found := map[string]BlockedKey{}
	for some := range slices.Chunk(keys, MaxBlockedKeys) {
		answer, err := o.ask(ctx, ticket.Command{List: len(some), Keys: some})
		if err != nil {
			return nil, err
		}
		for _, blocked := range answer.Blocked {
			found[blocked.Key] = BlockedKey(blocked)
		}
	}
	return found, nil
}

// giveUpPlaces tells the owners that these messages will not come back, or their keys would
// wait for them. It needs no owner now: the broker keeps the command for the next.
func (c *Client) giveUpPlaces(ctx context.Context, messages []Message) error {
	byQueue := map[string]map[string][]string{}
	for _, m := range messages {
		if m.ticket == "" || queuespec.CheckName(m.Queue) != nil {
			continue
		}
		if byQueue[m.Queue] == nil {
			byQueue[m.Queue] = map[string][]string{}
		}
		byQueue[m.Queue][m.OrderKey] = append(byQueue[m.Queue][m.OrderKey], m.ticket)
	}
	for queue, tickets := range byQueue {
		if err := c.Order(queue).giveUp(ctx, tickets); err != nil {
			return fmt.Errorf("some messages have a place in the order of queue %q, and stay until its owner can be told: %w", queue, err)
		}
	}
	return nil
}

func (o *Order) giveUp(ctx context.Context, tickets map[string][]string) error {
	if o.client.config.URL == "" {
		return errors.New("that takes the broker's URL")
	}
	b, err := o.client.connect()
	if err != nil {
		return err
	}
	if err = b.send(ctx, []confirm.Message{o.message(ticket.Command{GiveUp: tickets})})[0]; errors.Is(err, scheduler.ErrUnroutable) {
		return nil // the queue is no longer ordered
	}
	return err
}
