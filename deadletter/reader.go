package deadletter

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const (
	idleCheck = 500 * time.Millisecond
	// A page is cut short after this many quiet checks: few if the queue is empty, more if it is only slow.
	idleChecksEmpty, idleChecks = 6, 30
	// The broker searches a channel's unacked messages on every ack, so none may hold many.
	// Each may hold more than the last, since channels are limited too.
	heldPerChannel, moreHeldPerChannel = 500, 20
	anchorTag                          = "millpond-reader"
)

// reader takes a queue's messages a page at a time. What it does not ack stays with its channels.
//
// A quorum queue lets one consumer hold 2,000 messages, so each page has a consumer of its
// own. One more, the anchor, holds a single message and stays to the end: it shows others
// that the queue is being read.
type reader struct {
	conn  *amqp091.Connection
	ch    *amqp091.Channel // the anchor's
	queue string
	ended chan *amqp091.Error

	channels []*amqp091.Channel // the pages'; the last is in use
	held     int                // by the last
	pages    int

	anchor    <-chan amqp091.Delivery
	anchored  uint64 // the tag of the anchor's message
	ackAnchor bool   // put off, since the ack brings the anchor another
}

func newReader(conn *amqp091.Connection, ch *amqp091.Channel, queue string) *reader {
	return &reader{conn: conn, ch: ch, queue: queue, ended: ch.NotifyClose(make(chan *amqp091.Error, 1))}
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
	ch, err := r.pageChannel()
	if err != nil {
		return nil, err
	}
	r.pages++
	tag := "millpond-page-" + strconv.Itoa(r.pages)
	deliveries, err := r.consume(ch, tag, size-len(page))
	if err != nil {
		return nil, err
	}
	if page, err = r.receive(deliveries, page, size); err != nil {
		return nil, err
	}
	if err := ch.Cancel(tag, false); err != nil {
		return nil, err
	}
	for d := range deliveries {
		page = append(page, d)
	}
	return page, nil
}

func (r *reader) pageChannel() (*amqp091.Channel, error) {
	if slices.ContainsFunc(r.channels, (*amqp091.Channel).IsClosed) { // its messages would be read twice
		return nil, errors.New("the broker took back messages that were being held, as it does after its consumer timeout")
	}
	if len(r.channels) == 0 || r.held >= heldPerChannel+moreHeldPerChannel*len(r.channels) {
		ch, err := r.conn.Channel()
		if err != nil {
			return nil, err
		}
		r.channels, r.held = append(r.channels, ch), 0
	}
	return r.channels[len(r.channels)-1], nil
}

func (r *reader) moveAnchor(page []amqp091.Delivery) (_ []amqp091.Delivery, err error) {
	if r.anchor == nil {
		r.anchor, err = r.consume(r.ch, anchorTag, 1)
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

func (r *reader) consume(ch *amqp091.Channel, tag string, prefetch int) (<-chan amqp091.Delivery, error) {
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	return ch.Consume(r.queue, tag, false, false, false, false, nil)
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

// ack removes the messages of the last page that are marked as gone.
func (r *reader) ack(page []amqp091.Delivery, gone []bool) error {
	if len(page) > 0 && page[0].ConsumerTag == anchorTag {
		r.ackAnchor, page, gone = gone[0], page[1:], gone[1:]
	}
	if len(page) > 0 && r.held == 0 && !slices.Contains(gone, false) {
		return r.explain(page[len(page)-1].Ack(true))
	}
	for i := range page {
		if !gone[i] {
			r.held++
		} else if err := page[i].Ack(false); err != nil {
			return r.explain(err)
		}
	}
	return nil
}

// finish makes sure of the acks. The broker may hold them back while a quorum queue is busy,
// and forget them if the channel closes; the cancel waits until that queue has caught up.
func (r *reader) finish() (err error) {
	if r.anchor == nil {
		return nil
	}
	if len(r.channels) > 0 {
		_, err = inspect(r.channels[len(r.channels)-1], r.queue)
	}
	err = cmp.Or(err, r.ch.Cancel(anchorTag, false))
	if r.ackAnchor {
		err = cmp.Or(err, r.ch.Ack(r.anchored, false))
	}
	return r.explain(err)
}

// close lets go of all that was not acked.
func (r *reader) close() {
	for _, ch := range append(r.channels, r.ch) {
		_ = ch.Close()
	}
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
