package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

// ErrPermission means that the login lacks a permission that every subscription needs.
var ErrPermission = errors.New("the login lacks a permission")

const permissionCheckTimeout = 3 * time.Second

// checkCanCopy refuses a login that may not write to the default exchange, through which every
// copy is sent. With no answer, as under a memory alarm, it lets the subscription start.
func (c *Client) checkCanCopy(ctx context.Context) error {
	if c.declarer.canCopy.Load() || c.publish.Alarmed() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, permissionCheckTimeout)
	defer cancel()
	conn, err := c.publish.Conn(ctx)
	if err == nil {
		err = probeDefaultExchange(ctx, conn)
	}
	c.declarer.canCopy.Store(err == nil)
	if link.HasCode(err, amqp091.AccessRefused) {
		return fmt.Errorf(`%w: retries and dead letters are sent through the default exchange, so add amq\.default to its write pattern with rabbitmqctl set_permissions (%w)`, ErrPermission, err)
	}
	return nil
}

// probeDefaultExchange publishes to no queue. The message has no body, so the broker
// has read all of it by the time an alarm blocks the connection, and still answers.
func probeDefaultExchange(ctx context.Context, conn *amqp091.Connection) error {
	return link.Do(ctx, func() error {
		ch, err := conn.Channel()
		if err != nil {
			return err
		}
		defer func() { go func() { _ = ch.Close() }() }() // an alarm holds up the close
		closed, returned := ch.NotifyClose(make(chan *amqp091.Error, 1)), ch.NotifyReturn(make(chan amqp091.Return, 1))
		if err := ch.Publish("", "", true, false, amqp091.Publishing{}); err != nil {
			return err
		}
		if _, ok := <-returned; ok {
			return nil
		}
		return cmp.Or(<-closed, amqp091.ErrClosed)
	})
}
