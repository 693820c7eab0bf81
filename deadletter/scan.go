package deadletter

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// queueScan is a [Scan] of a queue.
type queueScan struct {
	Scan
	snapshot
	source  *Source
	renewAt int

	read, skipped int
	stopped       error // why no more are visited
}

func (s *Source) scanQueue(ctx context.Context, scan Scan) error {
	leftovers, err := s.scanOnce(ctx, scan)
	if len(leftovers) > 0 {
		err = errors.Join(err, s.removeLeftovers(ctx, leftovers))
	}
	return err
}

// scanOnce also returns the reader's leftovers.
func (s *Source) scanOnce(ctx context.Context, scan Scan) (leftovers []string, err error) {
	renewAt, err := s.renewAt(ctx)
	if err != nil {
		return nil, err
	}
	snap, end, err := s.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer end()
	defer func() {
		if failure := snap.finish(); failure != nil && (err == nil || errors.Is(err, errEnough)) {
			err = failure
		}
		leftovers = snap.leftovers()
	}()
	q := queueScan{Scan: scan, snapshot: snap, source: s, renewAt: renewAt}
	return nil, q.run(ctx)
}

func (q *queueScan) run(ctx context.Context) (err error) {
	for size := 1; size > 0 && q.read < q.total; {
		if err := ctx.Err(); err != nil {
			return err
		}
		if size, err = q.batch(ctx, min(size, q.MaxPage, q.total-q.read)); err != nil {
			return err
		}
	}
	if err = q.verdict(q.read); err != nil && q.skipped > 0 && !q.shared {
		err = fmt.Errorf("%w (or this machine's clock is behind: %d seemed to be parked after the reading began)", err, q.skipped)
	}
	return err
}

// batch deals with size messages. It returns the size for the next batch, or 0 if the queue ran dry.
func (q *queueScan) batch(ctx context.Context, size int) (next int, err error) {
	b := &batch{maxBytes: q.MaxBytes}
	defer b.close()
	if err := q.take(b, size); err != nil {
		return 0, err
	}
	dry, longest := b.len() < size, 0
	for b.len() > 0 { // even once stopped, since every message taken may need renewing
		page, err := b.page()
		if err != nil {
			return 0, err
		}
		gone := q.visit(ctx, page)
		page = page[:len(gone)]
		renewErr := q.source.renew(ctx, page, gone, q.renewAt)
		if err := errors.Join(renewErr, q.ack(page, gone)); err != nil {
			return 0, err
		}
		b.drop(len(page))
		longest = max(longest, len(page))
	}
	if q.stopped != nil || dry {
		return 0, q.stopped
	}
	return b.nextSize(longest), nil
}

// visit deals with the start of a page, and says for each of those messages whether to remove it.
func (q *queueScan) visit(ctx context.Context, page []amqp091.Delivery) (gone []bool) {
	gone = make([]bool, len(page))
	if q.stopped == nil {
		q.stopped = ctx.Err()
	}
	if q.stopped != nil {
		return gone
	}
	var originals []amqp091.Delivery
	var places []int
	for i := range page {
		if !overtook(&page[i], q.began) {
			originals, places = append(originals, page[i]), append(places, i)
		}
	}
	seen, remove, err := q.Visit(originals, q.total)
	for _, i := range remove {
		gone[places[i]] = true
	}
	if seen < len(originals) {
		gone = gone[:places[seen]]
	}
	q.read, q.skipped, q.stopped = q.read+seen, q.skipped+len(gone)-seen, err
	return gone
}

// overtook tells a message that came during the scan. It can pass older ones whatever its
// priority, since RabbitMQ 4 does not rank priority 0 strictly last.
func overtook(d *amqp091.Delivery, began time.Time) bool {
	if d.Redelivered {
		return false
	}
	header := wire.Lookup(d.Headers)
	record := delivery.ReadRecord(header)
	renewed, _ := time.Parse(time.RFC3339Nano, header(headerRenewed))
	_, died := lastDeath(d.Headers)
	// The time of replay tells a fail-back whose time of parking is coarse or missing.
	return renewed.After(began) || record.Replayed.After(began) || record.Parked.After(began) || died.After(began)
}
