package deadletter

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

const (
	// A reader waits this long for another process to finish, and then makes do with what is left.
	turnTimeout = 5 * time.Second
	turnPoll    = 20 * time.Millisecond
	pageBytes   = 16 << 20
	neverRenew  = math.MaxInt
)

// look is the sole reading of a queue, as far as that can be had.
type look struct {
	*reader
	total  int
	shared bool // another reader holds some of the messages
}

// begin waits for this process's turn at the queue, and then for other processes to leave.
func (s *Source) begin(ctx context.Context) (l look, end func(), err error) {
	name := s.dlq.Name
	if err := topology.CheckName(name); err != nil {
		return l, nil, fmt.Errorf("the queue's name is %w", err)
	}
	known, _ := s.client.turns.LoadOrStore(name, make(chan struct{}, 1))
	turn := known.(chan struct{})
	select {
	case turn <- struct{}{}:
	case <-ctx.Done():
		return l, nil, ctx.Err()
	}
	defer func() {
		if err != nil {
			<-turn
		}
	}()
	conn, err := s.client.conn(ctx)
	if err != nil {
		return l, nil, err
	}
	ch, err := conn.Channel()
	if err != nil {
		return l, nil, err
	}
	for deadline := time.Now().Add(turnTimeout); ; time.Sleep(turnPoll) {
		q, err := inspect(ch, name)
		if err = errors.Join(err, ctx.Err()); err != nil {
			_ = ch.Close()
			return l, nil, err
		}
		if q.Consumers == 0 || time.Now().After(deadline) {
			l = look{reader: newReader(conn, ch, name), total: q.Messages, shared: q.Consumers > 0}
			return l, func() { l.close(); <-turn }, nil
		}
	}
}

func (s *Source) depth(ctx context.Context) (int, error) {
	l, end, err := s.begin(ctx)
	if err != nil {
		return 0, err
	}
	defer end()
	return l.total, l.verdict(l.total)
}

func (l look) verdict(read int) error {
	if l.shared || read < l.total {
		return fmt.Errorf("%w: someone else is reading queue %q; try again when they have finished", ErrPartial, l.queue)
	}
	return nil
}

func (s *Source) scanQueue(ctx context.Context, scan Scan) (err error) {
	renewAt, err := s.renewAt(ctx)
	if err != nil {
		return err
	}
	l, end, err := s.begin(ctx)
	if err != nil {
		return err
	}
	defer end()
	defer func() {
		if failure := l.finish(); failure != nil && (err == nil || errors.Is(err, errEnough)) {
			err = failure
		}
	}()

	began, read := time.Now(), 0
	for size := 1; read < l.total; {
		if err := ctx.Err(); err != nil {
			return err
		}
		size = min(size, scan.MaxPage, l.total-read)
		taken, err := l.take(size)
		if err != nil {
			return err
		}
		var page []amqp091.Delivery
		var places []int
		for i := range taken {
			if !overtook(&taken[i], began) {
				page, places = append(page, taken[i]), append(places, i)
			}
		}
		read += len(page)
		remove, visitErr := scan.Visit(page, l.total)
		gone := make([]bool, len(taken))
		for _, i := range remove {
			gone[places[i]] = true
		}
		renewErr := s.renew(ctx, taken, gone, renewAt)
		if err := errors.Join(renewErr, l.ack(taken, gone)); err != nil {
			return err
		}
		if visitErr != nil {
			return visitErr
		}
		if len(taken) < size {
			break
		}
		size = nextSize(taken)
	}
	return l.verdict(read)
}

// overtook tells a message that came during the scan and, by its priority, passed older ones.
func overtook(d *amqp091.Delivery, began time.Time) bool {
	if d.Priority == 0 {
		return false
	}
	renewed, _ := time.Parse(time.RFC3339Nano, wire.Text(d.Headers[headerRenewed]))
	return !d.Redelivered && (renewed.After(began) || Decode(*d).Parked.After(began))
}

// nextSize starts small, so that a short look touches few messages, and keeps a page within pageBytes.
func nextSize(page []amqp091.Delivery) int {
	largest := 1
	for i := range page {
		largest = max(largest, len(page[i].Body))
	}
	return max(1, min(8*len(page), pageBytes/largest))
}

// headerRenewed is on copies with a priority, which may overtake the scan that made them.
const headerRenewed = "millpond-renewed"

// renewAt is the delivery count at which a message is replaced by a copy. AMQP does not show
// a queue's limit, which a policy may set, so an unknown one is taken to be the lowest.
func (s *Source) renewAt(ctx context.Context) (int, error) {
	if s.client.config.NoDeliveryLimit {
		return neverRenew, nil
	}
	if s.client.management == nil {
		return 1, nil
	}
	limit, err := s.client.management.deliveryLimit(ctx, s.dlq.Name)
	return limit / 2, err
}

// renew replaces the messages that are nearing the delivery limit, and marks them as gone.
func (s *Source) renew(ctx context.Context, page []amqp091.Delivery, gone []bool, at int) error {
	b, err := s.client.connect()
	if err != nil {
		return err
	}
	var copies []confirm.Message
	var places []int
	for i := range page {
		if count, exact := wire.Redeliveries(&page[i]); gone[i] || !exact || count < at {
			continue
		}
		m := Decode(page[i])
		p, failure := m.resting(wire.ParkedBudget(b.frameSize - len(headerRenewed) - 64))
		if failure != nil {
			err = failure
			continue
		}
		if p.Priority > 0 {
			p.Headers[headerRenewed] = time.Now().UTC().Format(time.RFC3339Nano)
		}
		copies, places = append(copies, confirm.Message{RoutingKey: s.dlq.Name, Publishing: p}), append(places, i)
	}
	for i, failure := range b.send(ctx, copies) {
		if gone[places[i]] = failure == nil; failure != nil {
			err = failure
		}
	}
	if err != nil {
		return fmt.Errorf("stopped reading %q: each look counts toward its delivery limit, if it has one, and a message could not be "+
			"replaced by a fresh copy (%w). Before you look again, give the management API's URL, which shows the limit, "+
			"or vouch that there is none (Config.NoDeliveryLimit, --no-delivery-limit)", s.dlq.Name, err)
	}
	return nil
}

func inspect(ch *amqp091.Channel, name string) (amqp091.Queue, error) {
	q, err := ch.QueueDeclarePassive(name, true, false, false, false, nil)
	switch {
	case link.HasCode(err, amqp091.NotFound):
		return q, fmt.Errorf("queue %q %w", name, topology.ErrMissing)
	case err != nil:
		return q, fmt.Errorf("look up queue %q: %w", name, err)
	}
	return q, nil
}

func (c *Client) exists(ctx context.Context, name string) error {
	conn, err := c.conn(ctx)
	if err != nil {
		return err
	}
	if err := topology.CheckName(name); err != nil {
		return fmt.Errorf("the queue's name is %w", err)
	}
	err = topology.Exists(conn, topology.Plan{Queues: []topology.Queue{{Name: name}}})
	if link.HasCode(err, amqp091.ResourceLocked) { // another connection's exclusive queue
		return nil
	}
	return err
}
