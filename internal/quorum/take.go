package quorum

import (
	"errors"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

const (
	// Messages expire while a batch is taken, so a short one must not be waited for long.
	dryCheck     = 100 * time.Millisecond
	stalledAfter = 15 * time.Second
)

// Take passes count unacked messages of a delay queue to add, or fewer if it runs dry. It leaves no consumer.
func Take(ch *amqp091.Channel, queue, tag string, count int, add func(amqp091.Delivery)) error {
	deliveries, _, err := consume(ch, queue, tag, count, add)
	if err != nil {
		return err
	}
	return cancel(ch, tag, deliveries, add)
}

// Hold is [Take] that leaves its consumer, unless the queue seemed empty. If the channel's node dies, the queue
// takes back what a consumer had, but what a cancelled one had only once that node is back.
// It reports whether the queue had nothing, and no other reader, who might hold messages and put them back.
func Hold(ch *amqp091.Channel, queue, tag string, count int) (held []amqp091.Delivery, isEmpty bool, err error) {
	add := func(d amqp091.Delivery) { held = append(held, d) }
	deliveries, isEmpty, err := consume(ch, queue, tag, count, add)
	if !isEmpty || len(held) > 0 {
		return held, false, err
	}
	// A busy client may not have read what it was sent, and a node that lags may not have sent it.
	if err := cancel(ch, tag, deliveries, add); err != nil {
		return nil, false, err
	}
	q, err := Count(ch, queue, stalledAfter)
	return held, len(held)+q.Messages+q.Consumers == 0, err
}

// cancel ends a consumer, and passes to add all that it was sent.
func cancel(ch *amqp091.Channel, tag string, deliveries <-chan amqp091.Delivery, add func(amqp091.Delivery)) error {
	if err := ch.Cancel(tag, false); err != nil {
		return err
	}
	for d := range deliveries {
		add(d)
	}
	if ch.IsClosed() { // which drops the unread deliveries
		return amqp091.ErrClosed
	}
	return nil
}

func consume(ch *amqp091.Channel, queue, tag string, count int, add func(amqp091.Delivery)) (more <-chan amqp091.Delivery, isEmpty bool, err error) {
	deliveries, err := link.Consume(ch, queue, tag, count)
	if err != nil {
		return nil, false, err
	}
	// A steady trickle must not keep the batch open, so the checks do not wait for quiet.
	check := time.NewTimer(dryCheck)
	defer check.Stop()
	for emptied, dry, heard := false, false, time.Now(); count > 0 && !dry; {
		select {
		case d, open := <-deliveries:
			if !open {
				return nil, false, errors.New("the queue was deleted, or the connection was lost")
			}
			add(d)
			count, heard = count-1, time.Now()
		case <-check.C:
			if time.Since(heard) > stalledAfter {
				return nil, false, fmt.Errorf("it %w", ErrStalled)
			}
			q, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
			if err != nil {
				return nil, false, err
			}
			// A real answer counts our consumer. One more check lets what was sent before it arrive.
			dry, emptied = emptied, q.Messages == 0 && q.Consumers > 0
			isEmpty = dry && emptied && q.Consumers == 1 // a cancelled one counts while it holds messages
			check.Reset(dryCheck)
		}
	}
	return deliveries, isEmpty, nil
}
