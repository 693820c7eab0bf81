package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

// waitingStore lets a [Source] scan a work queue's tiers and rungs. It has no other method of a [Store].
type waitingStore struct {
	Store
	client        *Client
	queue         string
	skipsBacklogs bool
}

// read matches a message by the time of its last failure, and returns it with its due time in Parked.
func (w waitingStore) read(d amqp091.Delivery, filter *Filter) (m Message, matches bool) {
	// They change with each rung, and would be read as a dead letter's.
	maps.DeleteFunc(d.Headers, func(key string, _ any) bool { return wire.IsBrokers(key) })
	original := wire.Original(d, w.queue)
	m = Decode(d)
	m.Queue, m.Handler, m.Topic = w.queue, "", ""
	m.Exchange, m.RoutingKey, m.Publishing = original.Exchange, original.RoutingKey, wire.Publishing(original)
	m.Reason = "it was snoozed or put off, and has not failed"
	if n := len(m.History); n > 0 {
		m.Reason = m.History[n-1].Error
	} else if m.ticket != "" && m.FirstFailed.IsZero() && d.Headers[header.PutOffs] == nil {
		m.Reason = "it waits behind an earlier message of its key"
	}
	m.Reason, m.Parked = cmp.Or(wire.Text(d.Headers[header.GivenUp]), m.Reason), cmp.Or(m.LastFailed, m.FirstFailed)
	matches = filter.matches(&m)
	m.Parked = timeIn(&d, header.Due)
	return m, matches
}

// Scan implements [Store].
func (w waitingStore) Scan(ctx context.Context, scan Scan) error {
	return w.withQueues(ctx, func(conn *amqp091.Connection, queues []Tier) error {
		// An owner releases a key's backlog once the messages before it have been purged or woken.
		// And a look that ends early would leave a backlog's first messages at its back.
		isBacklog := func(queue Tier) bool { return layout.IsBacklog(queue.Delay) }
		backlogs := slices.DeleteFunc(slices.Clone(queues), func(queue Tier) bool { return !isBacklog(queue) || w.skipsBacklogs })
		if queues = slices.DeleteFunc(queues, isBacklog); scan.Removes {
			queues = slices.Concat(backlogs, queues)
		} else {
			queues = slices.Concat(queues, backlogs)
		}
		s := waitingScan{Scan: scan, conn: conn, mover: newMover(w.client, conn), began: time.Now(), total: sumOf(queues)}
		return s.run(ctx, queues)
	})
}

func (w waitingStore) count(ctx context.Context) (n int, err error) {
	err = w.withQueues(ctx, func(_ *amqp091.Connection, queues []Tier) error {
		n = sumOf(queues)
		return nil
	})
	return n, err
}

func sumOf(queues []Tier) int { return QueueStatus{Tiers: queues}.Waiting() }

// withQueues gives use the sole reading of the tiers and then the rungs, the longest first, which
// is the way that messages move. Those in the shared rungs have been brought into them.
func (w waitingStore) withQueues(ctx context.Context, use func(*amqp091.Connection, []Tier) error) error {
	conn, unlock, err := w.client.lock(ctx, w.queue)
	if err != nil {
		return err
	}
	defer unlock()
	found, err := w.find(ctx)
	if err != nil {
		return err
	}
	moved, sweepErr := w.client.sweep(ctx, found.shared)
	if sweepErr != nil && !errors.Is(sweepErr, errRungTooLong) {
		return sweepErr
	}
	if moved > 0 {
		if found, err = w.find(ctx); err != nil {
			return err
		}
	}
	slices.Reverse(found.rungs)
	return cmp.Or(use(conn, slices.Concat(found.tiers, found.rungs)), sweepErr)
}

// delayQueues are where a work queue's messages can be, each kind the shortest first.
type delayQueues struct{ tiers, rungs, shared []Tier }

func (w waitingStore) find(ctx context.Context) (delayQueues, error) {
	if err := queuespec.CheckName(w.queue); err != nil {
		return delayQueues{}, fmt.Errorf("the queue's name is %w", err)
	}
	// What Status remembers as missing may have been made since, and would go unseen.
	s, _, err := w.client.newSurvey(ctx, &missingQueues{names: map[string]absence{}})
	if err != nil {
		return delayQueues{}, err
	}
	if s.conn, err = w.client.conn(ctx); err != nil {
		return delayQueues{}, err
	}
	return link.Await(ctx, func() (found delayQueues, err error) {
		defer s.close()
		found.tiers = s.tiersOf(ctx, w.queue)
		if s.hasExit(ctx, w.queue) {
			found.rungs, found.shared = s.rungs(ctx, w.queue), s.rungs(ctx, "")
		}
		own := slices.Concat(found.tiers, found.rungs)
		if s.err == nil && len(own)+len(found.shared) == 0 {
			return found, w.client.exists(ctx, w.queue)
		}
		if at := slices.IndexFunc(own, func(q Tier) bool { return q.Unknown }); at >= 0 {
			return found, fmt.Errorf("queue %q %w", own[at].Name, ErrStalled)
		}
		return found, cmp.Or(s.err, w.checkTiers(s.conn, found.tiers))
	})
}

// checkTiers refuses the tiers of an exclusive or auto-delete queue, which rungs would outlive.
func (w waitingStore) checkTiers(conn *amqp091.Connection, tiers []Tier) error {
	for _, tier := range tiers {
		if tier.Messages == 0 {
			continue
		}
		want := w.client.config.Scheme.Tier(w.queue, tier.Delay, tier.Priority)
		err := topology.Verify(conn, topology.Plan{Queues: []topology.Queue{want}})
		if errors.Is(err, topology.ErrDrift) {
			return fmt.Errorf("cannot read the messages that wait for %q, if it is exclusive or auto-delete: %q: %w", w.queue, tier.Name, topology.ErrDrift)
		} else if err != nil {
			return err
		}
	}
	return nil
}
