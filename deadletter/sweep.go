package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

const (
	// RabbitMQ 3.13 gives back a channel's messages in the order of their consumers' tags, if there are at most 32.
	maxHoldingConsumers = 30
	maxSweepBatch       = 2000
	// A rung whose delayed publishes were read is left alone until they have all gone, and at least this long.
	minSweepPause = time.Hour
)

var errRungTooLong = fmt.Errorf("%w: a shared rung holds too many delayed publishes to read past, so retries behind them are not seen", ErrPartial)

// sweep moves the retries in the shared rungs to the rungs of their own work queues, and returns
// how many there were. They come from format version 1, or from a service that may not declare.
//
// A delayed publish does not say when it is due, so it cannot be replaced by a copy. It is
// given back in order, and only once in each rung, for the reasons that [waitingScan] gives.
func (c *Client) sweep(ctx context.Context, shared []Tier) (moved int, err error) {
	if !slices.ContainsFunc(shared, func(rung Tier) bool { return rung.Messages > 0 && rung.Delay >= time.Second }) {
		return 0, nil
	}
	conn, unlock, err := c.lock(ctx, "")
	if err != nil {
		return 0, err
	}
	defer unlock()
	mover := newMover(c, conn)
	var tooLong error
	for _, rung := range slices.Backward(shared) {
		if rung.Delay < time.Second { // where every retry ends its wait
			break
		}
		s := rungSweep{client: c, conn: conn, mover: mover, rung: rung}
		err := s.run(ctx)
		if moved += s.moved; errors.Is(err, errRungTooLong) {
			tooLong = err
		} else if err != nil {
			return moved, fmt.Errorf("read queue %q: %w", rung.Name, err)
		}
	}
	return moved, tooLong
}

type rungSweep struct {
	client *Client
	conn   *amqp091.Connection
	mover  *mover
	rung   Tier

	moved, held int
}

// marker holds a message for as long as the rung must be left alone.
func (s *rungSweep) marker() topology.Queue {
	prefix := s.client.CatchAll()
	return topology.Queue{
		Name:      prefix + ".swept." + strings.TrimPrefix(s.rung.Name, prefix+".delay."),
		Arguments: amqp091.Table{"x-queue-type": "classic", "x-message-ttl": max(s.rung.Delay, minSweepPause).Milliseconds()},
	}
}

func (s *rungSweep) run(ctx context.Context) error {
	depth, err := depthOf(s.conn, s.rung.Name)
	if err != nil || depth == 0 {
		return err
	}
	marker := s.marker()
	if err := topology.Declare(s.conn, topology.Plan{Queues: []topology.Queue{marker}}); err != nil {
		return err
	}
	if marks, err := depthOf(s.conn, marker.Name); err != nil || marks > 0 {
		return err
	}
	err = s.read(ctx, depth)
	if s.held > 0 && (err == nil || errors.Is(err, errRungTooLong)) {
		_, markErr := s.client.sendToQueue(ctx, marker.Name, []amqp091.Publishing{{DeliveryMode: amqp091.Persistent}})
		return cmp.Or(markErr, err)
	}
	return err
}

// read holds the delayed publishes on one channel. However that closes, they return together and in order.
func (s *rungSweep) read(ctx context.Context, left int) error {
	ch, err := openHoldingChannel(s.conn)
	if err != nil {
		return err
	}
	defer func() { _ = ch.Close() }()
	// To stop among messages that an interrupted sweep gave back would put the first behind the rest.
	mayStop := true
	for size, batches, holding := 1, 0, 0; left > 0; batches++ {
		if holding == maxHoldingConsumers {
			return errRungTooLong
		}
		if mayStop && ctx.Err() != nil {
			return ctx.Err()
		}
		b, heldBefore := &batch{maxBytes: pageBytes}, s.held
		size = min(size, left, maxSweepBatch)
		err := quorum.Take(ch.Channel, s.rung.Name, fmt.Sprintf("millpond-sweep-%09d", batches), size, b.add)
		taken := b.len()
		if err == nil && taken > 0 {
			mayStop = !b.messages[taken-1].Redelivered
			err = s.moveRetries(ctx, ch, b)
		}
		if b.close(); err != nil || taken < size {
			return err
		}
		if s.held > heldBefore {
			holding++
		}
		left, size = left-taken, b.nextSize(taken)
	}
	return nil
}

func (s *rungSweep) moveRetries(ctx context.Context, ch *holdingChannel, b *batch) error {
	for b.len() > 0 {
		page, err := b.page()
		if err != nil {
			return err
		}
		var copies []waitingCopy
		for i, d := range page {
			if record := delivery.ReadRecord(wire.Lookup(d.Headers)); s.isRetry(d, record) {
				copies = append(copies, waitingCopy{Publishing: detach(d, record.Queue), queue: record.Queue, due: record.Due, place: i})
			}
		}
		gone := make([]bool, len(page))
		err = s.mover.move(context.WithoutCancel(ctx), copies, gone)
		if err := errors.Join(err, ch.removeGone(page, gone, s.held == 0)); err != nil {
			return err
		}
		s.moved, s.held = s.moved+len(copies), s.held+len(page)-len(copies)
		b.drop(len(page))
	}
	return nil
}

func (s *rungSweep) isRetry(d amqp091.Delivery, record delivery.Record) bool {
	return record.Queue != "" && !record.Due.IsZero() &&
		wire.Text(d.Headers[headerExit]) == layout.Of(s.client.config.Scheme).Exit(topology.Destination{RoutingKey: record.Queue}).Name
}
