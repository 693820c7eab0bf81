package deadletter

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/topology"
)

const (
	// A reader waits this long for another process to finish, and then makes do with what is left.
	turnTimeout = 5 * time.Second
	turnPoll    = 20 * time.Millisecond
)

// snapshot is the sole reading of a queue, as far as that can be had.
type snapshot struct {
	*reader
	total int
	began time.Time // when total was counted
}

// begin waits for this process's turn at the queue, and then for other processes to leave.
func (s *Source) begin(ctx context.Context) (snap snapshot, end func(), err error) {
	name := s.dlq.Name
	if err := queuespec.CheckName(name); err != nil {
		return snap, nil, fmt.Errorf("the queue's name is %w", err)
	}
	endTurn, err := s.client.takeTurn(ctx, name)
	if err != nil {
		return snap, nil, err
	}
	defer func() {
		if err != nil {
			endTurn()
		}
	}()
	conn, err := s.client.conn(ctx)
	if err != nil {
		return snap, nil, err
	}
	ch, err := conn.Channel()
	if err != nil {
		return snap, nil, err
	}
	defer func() { _ = ch.Close() }()
	recounter := s.client.newRecounter()
	defer recounter.close()
	for deadline := time.Now().Add(turnTimeout); ; time.Sleep(turnPoll) {
		q, err := inspect(ch, name)
		if err == nil {
			q, err = recounter.recount(ctx, q)
		}
		if err = errors.Join(err, ctx.Err()); err != nil {
			return snap, nil, err
		}
		if q.Consumers == 0 || time.Now().After(deadline) {
			snap = snapshot{reader: newReader(conn, name), total: q.Messages, began: time.Now()}
			snap.shared = q.Consumers > 0
			return snap, endTurn, nil
		}
	}
}

// takeTurn waits until no other goroutine has the turn of this name.
func (c *Client) takeTurn(ctx context.Context, name string) (end func(), err error) {
	known, _ := c.turns.LoadOrStore(name, make(chan struct{}, 1))
	turn := known.(chan struct{})
	select {
	case turn <- struct{}{}:
		return func() { <-turn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *Source) depth(ctx context.Context) (int, error) {
	snap, end, err := s.begin(ctx)
	if err != nil {
		return 0, err
	}
	defer end()
	return snap.total, snap.verdict(snap.total)
}

func (snap snapshot) verdict(read int) error {
	if snap.shared || read < snap.total {
		return fmt.Errorf("%w: someone else is reading queue %q; try again when they have finished", ErrPartial, snap.queue)
	}
	return nil
}

func (c *Client) exists(ctx context.Context, name string) error {
	conn, err := c.conn(ctx)
	if err != nil {
		return err
	}
	if err := queuespec.CheckName(name); err != nil {
		return fmt.Errorf("the queue's name is %w", err)
	}
	err = topology.Exists(conn, topology.Plan{Queues: []topology.Queue{{Name: name}}})
	if link.HasCode(err, amqp091.ResourceLocked) { // another connection's exclusive queue
		return nil
	}
	return err
}
