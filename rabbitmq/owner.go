package rabbitmq

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"math"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/topology"
)

const (
	answerTimeout = 5 * time.Second
	pingEvery     = 5 * time.Second
	pingWait      = 250 * time.Millisecond
	// Two nodes can notice a third's silence this far apart, at the broker's default net_ticktime.
	nodeLossSpread = 30 * time.Second
)

var errOwnerQueueGone = errors.New("the queue that marks the owner was deleted")

// An ordered queue's owner consumes its command queue, on the connection that has its deliveries.
// So that queue has a consumer for as long as an instance may have messages in hand.
//
// A quorum queue goes on counting the consumers of a dead node until that node is back. But it
// sends to the live consumer with the highest priority, so a ping tells the two apart.

// ownerWatch is what a subscription that stands by knows of the consumers that it has counted.
type ownerWatch struct {
	lastLive time.Time
	// deadSince is zero unless all the command queue's consumers were dead at the last look.
	deadSince time.Time
}

func (c *channel) commandQueue() topology.Queue {
	return layout.Of(c.client.config.Scheme).OrderCommands(c.queue.name)
}

func (c *channel) Vacant(ctx context.Context, ordered bool) (bool, error) {
	if ordered {
		if _, err := c.client.declarer.queues(ctx, c.opened, c.commandQueue()); err != nil {
			return false, err
		}
		if owned, err := c.isOwned(ctx); err != nil || owned {
			return false, err
		}
	}
	queue, err := inspect(ctx, c.conn, c.queue.name)
	// By then the work queue has taken back what a dead owner had in hand.
	ownerIsLongDead := !c.owners.deadSince.IsZero() && time.Since(c.owners.deadSince) > nodeLossSpread
	return err == nil && (queue.Consumers == 0 || ownerIsLongDead), err
}

func (c *channel) Ownership(ctx context.Context) (scheduler.Ownership, error) {
	switch owned, err := c.isOwned(ctx); {
	case link.HasCode(err, amqp091.NotFound), link.HasCode(err, amqp091.AccessRefused):
		return scheduler.NeverOrdered, nil
	case owned:
		return scheduler.Owned, nil
	default:
		return scheduler.Unowned, err
	}
}

func (c *channel) isOwned(ctx context.Context) (bool, error) {
	w := &c.owners
	if queue, err := inspect(ctx, c.conn, c.commandQueue().Name); err != nil || queue.Consumers == 0 {
		w.deadSince = time.Time{}
		return false, err
	}
	switch {
	case time.Since(w.lastLive) < pingEvery, c.client.publish.Alarmed(): // which would block the ping
		return true, nil
	case !w.deadSince.IsZero() && time.Since(w.deadSince) < nodeLossSpread:
		return false, nil
	}
	consuming, stop := context.WithCancel(c.closed)
	defer stop()
	commands, err := c.consumeCommands(ctx, consuming, math.MinInt64)
	if err != nil {
		return false, err
	}
	if c.ping(ctx, commands) == nil {
		*w = ownerWatch{lastLive: time.Now()}
		return true, nil
	}
	w.deadSince = cmp.Or(w.deadSince, time.Now())
	return false, nil
}

// consumeCommands starts a consumer that lasts until consuming ends. Its prefetch is wide, so that
// even a frozen one takes every ping.
func (c *channel) consumeCommands(ctx, consuming context.Context, priority int64) (<-chan amqp091.Delivery, error) {
	return link.Await(ctx, func() (<-chan amqp091.Delivery, error) {
		ch, err := c.conn.Channel()
		if err != nil {
			return nil, err
		}
		context.AfterFunc(consuming, func() { _ = ch.Close() })
		if err := ch.Qos(math.MaxUint16, 0, false); err != nil {
			return nil, err
		}
		return ch.Consume(c.commandQueue().Name, "", false, false, false, false, amqp091.Table{"x-priority": priority})
	})
}

// ping sends an empty command, and returns the first that then comes. That is nil if another consumer has taken it.
func (c *channel) ping(ctx context.Context, commands <-chan amqp091.Delivery) *amqp091.Delivery {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	empty := amqp091.Publishing{Body: []byte("{}"), Expiration: strconv.FormatInt(answerTimeout.Milliseconds(), 10)}
	c.client.sender.Send(ctx, confirm.Message{RoutingKey: c.commandQueue().Name, Publishing: empty})
	select {
	case d, open := <-commands:
		if open {
			return &d
		}
	case <-time.After(pingWait):
	}
	return nil
}

func (c *channel) Own(ctx context.Context) error {
	commands, err := c.consumeCommands(ctx, c.closed, -time.Now().UnixMilli()) // an earlier owner comes first
	if err != nil {
		return err
	}
	// A quorum queue that has no leader says that it has no consumer, so only now is the count sure.
	for {
		switch queue, err := inspect(ctx, c.conn, c.commandQueue().Name); {
		case err != nil:
			return err
		case queue.Consumers > 1:
			first := c.ping(ctx, commands)
			if first == nil {
				return scheduler.ErrStandby
			}
			if err := first.Nack(false, true); err != nil { // it may be an operator's
				return err
			}
			fallthrough
		case queue.Consumers == 1:
			c.owners = ownerWatch{}
			go c.serveCommands(commands)
			return nil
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
	c.client.sender.Send(ctx, confirm.Message{RoutingKey: to.ReplyTo, AllowUnroutable: true, Body: body})
}
