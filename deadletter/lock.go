package deadletter

import (
	"context"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/link"
)

// The broker logs an error for each try at a lock that is taken.
const lockPoll = 250 * time.Millisecond

// lock keeps every other reader from what waits for a work queue, or from the shared rungs if
// that is empty. It is an exclusive queue, so it goes with a process that is killed.
func (c *Client) lock(ctx context.Context, queue string) (conn *amqp091.Connection, unlock func(), err error) {
	name := c.CatchAll() + ".reading." + digest.Of(nil, queue)
	endTurn, err := c.takeTurn(ctx, name)
	if err != nil {
		return nil, nil, err
	}
	if conn, err = c.conn(ctx); err == nil {
		err = declareLock(ctx, conn, name)
	}
	if err != nil {
		endTurn()
		return nil, nil, err
	}
	return conn, func() {
		defer endTurn()
		_ = link.OnChannel(conn, func(ch *amqp091.Channel) error {
			_, err := ch.QueueDelete(name, false, false, false)
			return err
		})
	}, nil
}

func declareLock(ctx context.Context, conn *amqp091.Connection, name string) error {
	for deadline := time.Now().Add(turnTimeout); ; time.Sleep(lockPoll) {
		err := link.OnChannel(conn, func(ch *amqp091.Channel) error {
			_, err := ch.QueueDeclare(name, false, false, true, false, amqp091.Table{"x-queue-type": "classic"})
			return err
		})
		switch {
		case link.HasCode(err, amqp091.AccessRefused):
			return fmt.Errorf("reading what waits takes a login that may declare the ladder's queues: %w", err)
		case !link.HasCode(err, amqp091.ResourceLocked):
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case time.Now().After(deadline):
			return fmt.Errorf("%w: someone else is reading the waiting messages; try again when they have finished", ErrPartial)
		}
	}
}
