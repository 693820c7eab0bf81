package deadletter

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

// Messages expire while a batch is taken, so a short one must not be waited for long.
const dryCheck = 100 * time.Millisecond

// takeFromDelayQueue fills b with size messages, or fewer if the queue runs dry. It leaves no consumer.
func (c *holdingChannel) takeFromDelayQueue(b *batch, queue, tag string, size int) error {
	deliveries, err := consume(c.Channel, queue, tag, size)
	if err != nil {
		return err
	}
	// A steady trickle must not keep the batch open, so the checks do not wait for quiet.
	check := time.NewTimer(dryCheck)
	defer check.Stop()
	for emptied, dry, heard := false, false, time.Now(); b.len() < size && !dry; {
		select {
		case d, open := <-deliveries:
			if !open {
				return errors.New("the queue was deleted, or the connection was lost")
			}
			b.add(d)
			heard = time.Now()
		case <-check.C:
			if time.Since(heard) > idleChecks*idleCheck {
				return fmt.Errorf("it %w", ErrStalled)
			}
			q, err := inspect(c.Channel, queue)
			if err != nil {
				return err
			}
			// A real answer counts our consumer. One more check lets what was sent before it arrive.
			dry, emptied = emptied, q.Messages == 0 && q.Consumers > 0
			check.Reset(dryCheck)
		}
	}
	err = c.Cancel(tag, false)
	if err == nil {
		for d := range deliveries {
			b.add(d)
		}
	}
	return err
}

func depthOf(conn *amqp091.Connection, queue string) (depth int, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), recountTimeout)
	defer cancel()
	err = link.OnChannel(conn, func(ch *amqp091.Channel) error {
		q, err := countPromptly(ctx, ch, queue)
		depth = q.Messages
		return err
	})
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("it %w", ErrStalled)
	}
	return depth, err
}
