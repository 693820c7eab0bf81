package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

// watchedQueue has our consumer, which gets any message that arrives. That stands in for
// deleting only if empty, which a quorum queue does not support.
type watchedQueue struct {
	ch         *amqp091.Channel
	deliveries <-chan amqp091.Delivery
}

// deleteQueues watches the queues until the statistics have caught up, and then deletes those that stayed empty.
func (r *remover) deleteQueues(ctx context.Context) (deleted []string, err error) {
	deleted = []string{}
	if len(r.queues) == 0 {
		return deleted, nil
	}
	// Its own connection, which the broker closes if a queue has no leader. Closing it returns what arrived.
	own := r.client.newRecounter()
	defer own.close()
	connecting, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := own.link.Conn(connecting)
	if err != nil {
		return deleted, err
	}
	watched := map[string]watchedQueue{}
	for _, name := range r.queues {
		if watched[name], err = r.watch(ctx, conn, name); err != nil {
			return deleted, fmt.Errorf("watch queue %q: %w", name, err)
		}
	}
	for began := time.Now(); time.Since(began) < heldIdleLimit; r.refuseArrivals(watched) {
		if r.blocked() || len(r.queues) == 0 {
			return deleted, nil
		}
		if err := pause(ctx); err != nil {
			return deleted, err
		}
	}
	s, err := r.survey(ctx)
	if err == nil {
		err = r.check(ctx, s, true)
	}
	for r.refuseArrivals(watched); err == nil && len(r.queues) > 0 && !r.blocked(); r.refuseArrivals(watched) {
		name := r.queues[0]
		if err = r.delete(ctx, name, watched[name]); err == nil {
			deleted, r.queues = append(deleted, name), r.queues[1:]
		}
	}
	return deleted, err
}

func (r *remover) watch(ctx context.Context, conn *amqp091.Connection, name string) (watchedQueue, error) {
	ctx, cancel := context.WithTimeout(ctx, recountTimeout)
	defer cancel()
	return link.Await(ctx, func() (w watchedQueue, err error) {
		if w.ch, err = conn.Channel(); err == nil && !r.holdsNoMessages(name) {
			w.deliveries, err = link.Consume(w.ch, name, "millpond-remove", 0)
		}
		return w, err
	})
}

func (r *remover) refuseArrivals(watched map[string]watchedQueue) {
	for _, name := range r.queues {
		select {
		case _, arrived := <-watched[name].deliveries:
			why := "could not be watched, since the broker ended the consumer"
			if arrived {
				why = "has just been sent a message"
			}
			r.refuse(name, why)
			go func() { _ = watched[name].ch.Close() }()
		default:
		}
	}
}

// delete parks in the catch-all any message that arrives at the last moment. Once begun, it outlasts ctx.
func (r *remover) delete(ctx context.Context, name string, w watchedQueue) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), sendTimeout)
	defer cancel()
	late, err := link.Await(ctx, func() (late []amqp091.Delivery, err error) {
		if _, err = w.ch.QueueDelete(name, false, false, false); err == nil && w.deliveries != nil {
			for d := range w.deliveries { // until the broker cancels the consumer
				late = append(late, d)
			}
		}
		return late, err
	})
	if err != nil {
		return fmt.Errorf("delete queue %q: %w", name, err)
	}
	if len(late) == 0 {
		return nil
	}
	if err := r.parkLate(ctx, name, late); err != nil {
		return fmt.Errorf("queue %q was sent %d messages as it was deleted, and they may be lost: %w", name, len(late), err)
	}
	r.refused[name] = fmt.Sprintf("was sent messages as it was deleted, and %q now has those %d", r.client.config.Scheme.CatchAll().Name, len(late))
	return nil
}

func (r *remover) parkLate(ctx context.Context, name string, late []amqp091.Delivery) error {
	b, err := r.client.connect()
	if err != nil {
		return err
	}
	conn, err := r.client.conn(ctx)
	if err != nil {
		return err
	}
	catchAll := r.client.config.Scheme.CatchAll()
	if err := topology.Declare(conn, topology.Plan{Queues: []topology.Queue{catchAll}}); err != nil {
		return err
	}
	copies := make([]confirm.Message, len(late))
	for i, d := range late {
		p := wire.Publishing(d)
		if record := delivery.ReadRecord(wire.Lookup(d.Headers)); record.Parked.IsZero() {
			record.Queue, record.Due, record.Parked = r.workQueue, time.Time{}, time.Now()
			record.Reason = fmt.Sprintf("it reached queue %q as that was being removed", name)
			p = wire.Copy(wire.Original(d, r.workQueue), record)
		}
		maps.DeleteFunc(p.Headers, func(key string, _ any) bool { return wire.IsBrokers(key) })
		copies[i] = confirm.Message{RoutingKey: catchAll.Name, Publishing: p}
	}
	return cmp.Or(b.send(ctx, copies)...)
}
