package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// On a line of its own, so that the message's cause stays that of its last error.
const parkedByHand = "\nIt was parked by hand while it waited."

// Wake sends the matching messages to their work queue now, with their retry counts and
// histories. An original is removed once its copy is confirmed and routed. One that fails
// again meanwhile is not woken twice.
//
// In an ordered queue, a key's later messages follow its first, whether they match or not. Wake
// gives the first up to five seconds to run, and leaves them waiting if it fails again.
func (w *Waiting) Wake(ctx context.Context, filter Filter, options WaitingOptions) (Progress, error) {
	keys := wokenKeys{Order: w.store.client.Order(w.store.queue), firsts: map[string]BlockedKey{}, moving: map[string]bool{}}
	progress, err := w.wake(ctx, filter, options, keys.goingNow)
	if err == nil || errors.Is(err, ErrNotFound) {
		progress.Done += keys.following
		err = errors.Join(err, keys.wakeFollowing(ctx))
	}
	return progress, err
}

// wake sends those of each page whose indexes choose returns.
func (w *Waiting) wake(ctx context.Context, filter Filter, options WaitingOptions, choose func(context.Context, []Message) []int) (Progress, error) {
	client, queue := w.store.client, w.store.queue
	if err := client.exists(ctx, queue); err != nil {
		return Progress{}, fmt.Errorf("cannot wake: %w", err)
	}
	return w.change(ctx, filter, options, func(matches []Message) ([]int, error) {
		places := choose(ctx, matches)
		chosen := make([]Message, len(places))
		for i, place := range places {
			chosen[i] = matches[place]
		}
		done, err := client.sendToQueue(ctx, queue, wokenCopies(chosen))
		for i := range done {
			done[i] = places[done[i]]
		}
		return done, err
	})
}

func wokenCopies(messages []Message) []amqp091.Publishing {
	copies := make([]amqp091.Publishing, len(messages))
	for i, m := range messages {
		copies[i] = wire.Woken(m.stored, m.Exchange, m.RoutingKey)
	}
	return copies
}

// Park gives the matching messages up, each with its last error as the reason. They go to
// [Config.Store] if there is one, and else to the work queue's DLQ.
//
// One that has a place in its key's order goes on waiting, and the error says so. Its key would
// take it for lost, and go on without it. [Order.Skip] parks a key's first message.
func (w *Waiting) Park(ctx context.Context, filter Filter, options WaitingOptions) (Progress, error) {
	ordered := 0
	filter.where = func(m *Message) bool {
		if m.ticket != "" {
			ordered++
		}
		return m.ticket == ""
	}
	progress, err := w.park(ctx, filter, options)
	if ordered > 0 && (err == nil || errors.Is(err, ErrNotFound)) && (!options.DryRun || progress.Matched == 0) {
		err = fmt.Errorf("%d have a place in their keys' order, and go on waiting; to park a key's first message and go on without it, skip it (Order.Skip, millpond order skip)", ordered)
	}
	return progress, err
}

func (w *Waiting) park(ctx context.Context, filter Filter, options WaitingOptions) (Progress, error) {
	client, queue := w.store.client, w.store.queue
	letters := client.Source(queue)
	if !options.DryRun {
		if _, err := w.store.find(ctx); err != nil { // so that a misspelt name gets no DLQ
			return Progress{}, err
		}
		if err := letters.prepare(ctx); err != nil {
			return Progress{}, fmt.Errorf("cannot park: %w", err)
		}
	}
	return w.change(ctx, filter, options, func(matches []Message) ([]int, error) {
		copies := make([]amqp091.Publishing, len(matches))
		for i := range matches {
			copies[i] = parkedCopy(&matches[i])
		}
		if letters.store == nil {
			return client.sendToQueue(ctx, letters.dlq.Name, copies)
		}
		rows := make([]amqp091.Delivery, len(copies))
		for i, p := range copies {
			rows[i] = archive.Delivery(matches[i].Exchange, matches[i].RoutingKey, p)
		}
		ctx, cancel := withGrace(ctx)
		defer cancel()
		if err := letters.store.Add(ctx, queue, rows); err != nil {
			return nil, err
		}
		return indexes(matches), nil
	})
}

// parkedCopy fits in a frame, since a waiting message has room to spare for the broker's headers.
func parkedCopy(m *Message) amqp091.Publishing {
	record := delivery.ReadRecord(wire.Lookup(m.stored.Headers))
	record.Queue, record.Reason, record.Parked, record.Due = m.Queue, m.Reason+parkedByHand, time.Now(), time.Time{}
	p := detach(m.stored, m.Queue)
	delete(p.Headers, header.Due)
	delete(p.Headers, header.GivenUp)
	for key, value := range record.Headers() {
		p.Headers[key] = value
	}
	return p
}

func (w *Waiting) change(ctx context.Context, filter Filter, options WaitingOptions, act func([]Message) ([]int, error)) (Progress, error) {
	t := task{filter: filter, onProgress: options.OnProgress}
	if !options.DryRun {
		t.removes, t.act = true, act
	}
	return w.source.run(ctx, t)
}

// sendToQueue returns the indexes of the copies that the queue took, and the first failure.
func (c *Client) sendToQueue(ctx context.Context, queue string, copies []amqp091.Publishing) (done []int, err error) {
	b, err := c.connect()
	if err != nil {
		return nil, err
	}
	messages := make([]confirm.Message, len(copies))
	for i, p := range copies {
		messages[i] = confirm.Message{RoutingKey: queue, Publishing: p}
	}
	for i, failure := range b.send(ctx, messages) {
		if err = cmp.Or(err, failure); failure == nil {
			done = append(done, i)
		}
	}
	if err != nil {
		err = fmt.Errorf("send to queue %q: %w; the rest still wait", queue, err)
	}
	return done, err
}
