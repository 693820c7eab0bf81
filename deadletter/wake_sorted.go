package deadletter

import (
	"cmp"
	"context"
	"errors"
	"slices"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/internal/wire"
)

// waitingTicket tells a waiting copy from a later one of the same message.
type waitingTicket struct{ key, ticket, due string }

func waitingTicketOf(m *Message) waitingTicket {
	return waitingTicket{m.OrderKey, m.ticket, wire.Text(m.stored.Headers[header.Due])}
}

// outsideBacklogs is the waiting messages that the owner does not release by itself.
func (o *Order) outsideBacklogs() *Waiting {
	return newWaiting(waitingStore{client: o.client, queue: o.queue, skipsBacklogs: true})
}

// wakeSorted wakes the messages of some keys in the order of their tickets. They lie in several
// rungs, and the owner would send those that came far ahead of their turn back to wait.
//
// So one scan reads them and another removes them. An original that comes due in between, or that
// a crash leaves, has the same ticket as its copy, and the owner knows it for a duplicate.
func (o *Order) wakeSorted(ctx context.Context, keys []string, onProgress func(Progress)) (Progress, error) {
	w := o.outsideBacklogs()
	slices.Sort(keys)
	ofKeys := Filter{where: func(m *Message) bool {
		_, found := slices.BinarySearch(keys, m.OrderKey)
		return found
	}}
	copies := &batch{maxBytes: pageBytes}
	defer copies.close()
	var originals []waitingTicket
	progress, err := w.source.run(ctx, task{filter: ofKeys, onProgress: onProgress, act: func(matches []Message) ([]int, error) {
		for i, p := range wokenCopies(matches) {
			copies.add(archive.Delivery("", "", p))
			originals = append(originals, waitingTicketOf(&matches[i]))
		}
		return nil, nil
	}})
	if err != nil {
		return progress, err
	}
	byTicket := make([]int, len(originals))
	for i := range byTicket {
		byTicket[i] = i
	}
	slices.SortFunc(byTicket, func(a, b int) int {
		return cmp.Compare(ticket.Parse(originals[a].ticket).Number, ticket.Parse(originals[b].ticket).Number)
	})
	copies.reorder(byTicket)

	sent := map[waitingTicket]int{}
	for err == nil && copies.len() > 0 {
		var done []int
		var size int
		done, size, err = w.sendPage(ctx, copies)
		for _, i := range done {
			sent[originals[byTicket[i]]]++
		}
		byTicket, progress.Done = byTicket[size:], progress.Done+len(done)
	}
	if progress.Done > 0 {
		err = errors.Join(err, w.removeOriginals(context.WithoutCancel(ctx), sent, progress.Done))
	}
	return progress, err
}

// sendPage sends the first of the copies, and returns how many it took from them.
func (w *Waiting) sendPage(ctx context.Context, copies *batch) (done []int, size int, err error) {
	page, err := copies.page()
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, 0, err
	}
	publishings := make([]amqp091.Publishing, min(len(page), maxPage))
	for i := range publishings {
		publishings[i] = wire.Publishing(page[i])
	}
	copies.drop(len(publishings))
	done, err = w.store.client.sendToQueue(ctx, w.store.queue, publishings)
	return done, len(publishings), err
}

func (w *Waiting) removeOriginals(ctx context.Context, counts map[waitingTicket]int, total int) error {
	filter := Filter{Limit: total, where: func(m *Message) bool {
		original := waitingTicketOf(m)
		if counts[original] == 0 {
			return false
		}
		counts[original]--
		return true
	}}
	_, err := w.source.run(ctx, task{filter: filter, removes: true, act: func(matches []Message) ([]int, error) { return indexes(matches), nil }})
	return err
}

// reorder puts the message that was at places[i] at i.
func (b *batch) reorder(places []int) {
	messages, spilled := slices.Clone(b.messages), slices.Clone(b.spilled)
	for i, place := range places {
		b.messages[i], b.spilled[i] = messages[place], spilled[place]
	}
}
