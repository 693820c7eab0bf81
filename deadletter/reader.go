package deadletter

import (
	"fmt"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const (
	idleCheck = 500 * time.Millisecond
	// A page is cut short after this many quiet checks: few if the queue is empty, more if it is only slow.
	idleChecksEmpty, idleChecks = 6, 30
	anchorTag                   = "millpond-1"
)

// reader takes a queue's messages a page at a time. What it does not ack stays with its channel.
//
// A quorum queue lets one consumer hold 2,000 messages, so each page has a consumer of its
// own. The first, the anchor, holds one message and stays to the end: it shows others that the
// queue is being read.
type reader struct {
	ch    *amqp091.Channel
	queue string
	ended chan *amqp091.Error

	pages     int
	anchored  uint64 // the anchor's delivery tag
	ackAnchor bool
}

func newReader(ch *amqp091.Channel, queue string) *reader {
	return &reader{ch: ch, queue: queue, ended: ch.NotifyClose(make(chan *amqp091.Error, 1))}
}

// take returns size messages, or fewer if no more come. It takes no context, since
// messages left on the way would have their delivery count raised unseen.
func (r *reader) take(size int) ([]amqp091.Delivery, error) {
	r.pages++
	tag := "millpond-" + strconv.Itoa(r.pages)
	if err := r.ch.Qos(size, 0, false); err != nil {
		return nil, r.explain(err)
	}
	deliveries, err := r.ch.Consume(r.queue, tag, false, false, false, false, nil)
	if err != nil {
		return nil, r.explain(err)
	}
	page := make([]amqp091.Delivery, 0, size)
	for idle, limit := 0, idleChecks; len(page) < size && idle < limit; {
		select {
		case d, open := <-deliveries:
			if !open {
				return nil, r.explain(amqp091.ErrClosed)
			}
			page, idle, limit = append(page, d), 0, idleChecks
		case <-time.After(idleCheck):
			q, err := inspect(r.ch, r.queue)
			if err != nil {
				return nil, err
			}
			if idle++; q.Messages == 0 {
				limit = idleChecksEmpty
			}
		}
	}
	if tag == anchorTag && len(page) > 0 {
		r.anchored = page[0].DeliveryTag
		return page, nil
	}
	if err := r.ch.Cancel(tag, false); err != nil {
		return nil, r.explain(err)
	}
	for d := range deliveries {
		page = append(page, d)
	}
	return page, nil
}

func (r *reader) ack(page []amqp091.Delivery, gone map[uint64]bool) error {
	for i := range page {
		switch tag := page[i].DeliveryTag; {
		case !gone[tag]:
		case tag == r.anchored:
			r.ackAnchor = true // now, it would be sent another
		default:
			if err := r.ch.Ack(tag, false); err != nil {
				return r.explain(err)
			}
		}
	}
	return nil
}

// finish makes sure of the acks. The broker may hold them back while a quorum queue is busy,
// and forget them if the channel closes; the cancel waits until that queue has caught up.
func (r *reader) finish() error {
	if r.anchored == 0 {
		return nil
	}
	err := r.ch.Cancel(anchorTag, false)
	if err == nil && r.ackAnchor {
		err = r.ch.Ack(r.anchored, false)
	}
	if err == nil {
		_, err = inspect(r.ch, r.queue)
	}
	if err != nil {
		return r.explain(err)
	}
	return nil
}

func (r *reader) explain(err error) error {
	select {
	case why := <-r.ended:
		if why != nil {
			err = why
		}
	default:
	}
	return fmt.Errorf("read queue %q: %w", r.queue, err)
}
