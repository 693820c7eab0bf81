package deadletter

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const (
	idleCheck = 500 * time.Millisecond
	// A page is cut short after this many quiet checks: few if the queue is empty, more if it is only slow.
	idleChecksEmpty, idleChecks = 6, 30
	anchorTag                   = "millpond-reader"
)

// reader takes a queue's messages a page at a time. What it does not ack stays with its channel.
//
// A quorum queue lets one consumer hold 2,000 messages, so each page has a consumer of its
// own. One more, the anchor, holds a single message and stays to the end: it shows others
// that the queue is being read.
type reader struct {
	ch    *amqp091.Channel
	queue string
	ended chan *amqp091.Error

	pages     int
	anchor    <-chan amqp091.Delivery
	anchored  uint64 // the tag of the anchor's message
	ackAnchor bool   // put off, since the ack brings the anchor another
}

func newReader(ch *amqp091.Channel, queue string) *reader {
	return &reader{ch: ch, queue: queue, ended: ch.NotifyClose(make(chan *amqp091.Error, 1))}
}

// take returns size messages, or fewer if no more come. It takes no context, since
// messages left on the way would have their delivery count raised unseen.
func (r *reader) take(size int) (page []amqp091.Delivery, err error) {
	defer func() { err = r.explain(err) }()
	page = make([]amqp091.Delivery, 0, size)
	if r.anchor == nil || r.ackAnchor {
		if page, err = r.moveAnchor(page); err != nil || len(page) == 0 || size == 1 {
			return page, err
		}
	}
	r.pages++
	tag := "millpond-page-" + strconv.Itoa(r.pages)
	deliveries, err := r.consume(tag, size-len(page))
	if err != nil {
		return nil, err
	}
	if page, err = r.receive(deliveries, page, size); err != nil {
		return nil, err
	}
	if err := r.ch.Cancel(tag, false); err != nil {
		return nil, err
	}
	for d := range deliveries {
		page = append(page, d)
	}
	return page, nil
}

func (r *reader) moveAnchor(page []amqp091.Delivery) (_ []amqp091.Delivery, err error) {
	if r.anchor == nil {
		r.anchor, err = r.consume(anchorTag, 1)
	} else {
		r.ackAnchor, err = false, r.ch.Ack(r.anchored, false)
	}
	if err != nil {
		return nil, err
	}
	if page, err = r.receive(r.anchor, page, 1); len(page) > 0 {
		r.anchored = page[0].DeliveryTag
	}
	return page, err
}

func (r *reader) consume(tag string, prefetch int) (<-chan amqp091.Delivery, error) {
	if err := r.ch.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	return r.ch.Consume(r.queue, tag, false, false, false, false, nil)
}

func (r *reader) receive(deliveries <-chan amqp091.Delivery, page []amqp091.Delivery, size int) ([]amqp091.Delivery, error) {
	quiet := time.NewTimer(idleCheck)
	defer quiet.Stop()
	for idle, limit := 0, idleChecks; len(page) < size && idle < limit; quiet.Reset(idleCheck) {
		select {
		case d, open := <-deliveries:
			if !open {
				return nil, errors.New("the queue was deleted, or the connection was lost")
			}
			page, idle, limit = append(page, d), 0, idleChecks
		case <-quiet.C:
			q, err := inspect(r.ch, r.queue)
			if err != nil {
				return nil, err
			}
			if idle++; q.Messages == 0 {
				limit = idleChecksEmpty
			}
		}
	}
	return page, nil
}

func (r *reader) ack(page []amqp091.Delivery, gone map[uint64]bool) error {
	for i := range page {
		switch tag := page[i].DeliveryTag; {
		case !gone[tag]:
		case tag == r.anchored:
			r.ackAnchor = true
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
	if r.anchor == nil {
		return nil
	}
	err := r.ch.Cancel(anchorTag, false)
	if err == nil && r.ackAnchor {
		err = r.ch.Ack(r.anchored, false)
	}
	if err == nil {
		_, err = inspect(r.ch, r.queue)
	}
	return r.explain(err)
}

func (r *reader) explain(err error) error {
	if err == nil {
		return nil
	}
	select {
	case why := <-r.ended:
		if why != nil {
			err = why
		}
	default:
	}
	return fmt.Errorf("read queue %q: %w", r.queue, err)
}
