package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/wire"
)

// waitingScan is a [Scan] of delay queues. It gives no message back to its queue, and has the [mover] replace it.
//
// A quorum queue expires only its first message, and puts one that is given back behind all that
// were given back before it. After two looks, a message could so be late by its whole delay.
// RabbitMQ 4 also sends a message on early at its 21st return.
type waitingScan struct {
	Scan
	conn  *amqp091.Connection
	mover *mover
	began time.Time
	total int

	stopped error // why no more are visited
}

func (s *waitingScan) run(ctx context.Context, queues []Tier) error {
	for _, queue := range queues {
		if err := s.readQueue(ctx, queue); err != nil {
			return fmt.Errorf("read queue %q: %w", queue.Name, err)
		}
		if s.stopped != nil {
			break
		}
	}
	return s.stopped
}

// readQueue ends after the messages that are there now, or once only this scan's copies are left.
func (s *waitingScan) readQueue(ctx context.Context, queue Tier) error {
	left, err := depthOf(s.conn, queue.Name)
	others := left - s.mover.copiesIn(queue)
	for size := 1; err == nil && s.stopped == nil && left > 0 && others > 0; {
		if s.stopped = ctx.Err(); s.stopped != nil {
			break
		}
		var took takenBatch
		took, err = s.readBatch(ctx, queue, min(size, left, s.MaxPage))
		left, others, size = left-max(took.all, 1), others-took.others, took.nextSize
		if err == nil && took.dry { // the rest have expired, or were slow to come
			var depth int
			depth, err = depthOf(s.conn, queue.Name)
			left = min(left, depth)
		}
	}
	return err
}

// takenBatch counts all of a batch, and those that are not this scan's copies.
type takenBatch struct {
	all, others, nextSize int
	dry                   bool
}

func (s *waitingScan) readBatch(ctx context.Context, queue Tier, size int) (took takenBatch, err error) {
	ch, err := openHoldingChannel(s.conn)
	if err != nil {
		return took, err
	}
	defer func() { _ = ch.Close() }()
	b := &batch{maxBytes: s.MaxBytes}
	defer b.close()
	if err := quorum.Take(ch.Channel, queue.Name, "millpond-waiting", size, b.add); err != nil {
		return took, err
	}
	took = takenBatch{all: b.len(), nextSize: b.nextSize(b.len()), dry: b.len() < size}
	for b.len() > 0 { // even once stopped, since every message taken must be replaced
		page, err := b.page()
		if err != nil {
			return took, err
		}
		for i := range page {
			if !s.mover.made(&page[i]) {
				took.others++
			}
		}
		if err := s.readPage(ctx, ch, queue, page); err != nil {
			return took, err
		}
		b.drop(len(page))
	}
	return took, nil
}

func (s *waitingScan) readPage(ctx context.Context, ch *holdingChannel, queue Tier, page []amqp091.Delivery) error {
	gone := make([]bool, len(page))
	if s.Removes {
		s.visit(page, gone)
	}
	var copies []waitingCopy
	for i := range page {
		if !gone[i] { // one that does not say when it is due waits its whole delay again, rather than come early
			due := cmp.Or(timeIn(&page[i], header.Due), time.Now().Add(queue.Delay))
			copies = append(copies, waitingCopy{Publishing: detach(page[i], s.Queue), queue: s.Queue, due: due, place: i, from: queue})
		}
	}
	err := s.mover.move(ctx, copies, gone)
	if err = errors.Join(err, ch.removeGone(page, gone, true)); err == nil && !s.Removes {
		s.visit(page, gone) // only now, as the caller may take its time
	}
	return err
}

// visit leaves out what came during the scan, and marks the messages to remove as gone.
func (s *waitingScan) visit(page []amqp091.Delivery, gone []bool) {
	if s.stopped != nil {
		return
	}
	var originals []amqp091.Delivery
	var places []int
	for i := range page {
		if !s.mover.made(&page[i]) && !timeIn(&page[i], header.LastFailed).After(s.began) {
			originals, places = append(originals, page[i]), append(places, i)
		}
	}
	var remove []int
	_, remove, s.stopped = s.Visit(originals, s.total)
	for _, i := range remove {
		gone[places[i]] = true
	}
}

// timeIn reads one time of a record, and spares the parsing of its history.
func timeIn(d *amqp091.Delivery, name string) time.Time {
	t, _ := time.Parse(time.RFC3339, wire.Text(d.Headers[name]))
	return t
}
