package millpondtest

import (
	"cmp"
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// inHand is the delivery.Broker of one message.
type inHand struct {
	*subscription
	stored
}

func (h inHand) Received() *message.Message { return h.clone() }

func (h inHand) Returning() bool { return h.fetching.Err() != nil }

func (h inHand) Delay(_ context.Context, wait delivery.Wait, record delivery.Record) error {
	h.record = record
	h.pond.after(wait.Delay, func() { h.pond.push(h.shared.Queue, h.stored) })
	return nil
}

func (h inHand) Park(_ context.Context, record delivery.Record) error {
	h.pond.mu.Lock()
	defer h.pond.mu.Unlock()
	q := h.pond.queues[h.shared.Queue]
	// Through the headers, so that a test sees the texts cut as they would be.
	q.parked = append(q.parked, Parked{Message: h.clone(), Record: delivery.ReadRecord(record.Headers().Get)})
	return nil
}

func (h inHand) Reject(_ context.Context, exchange string, record delivery.Record) error {
	own, hasOwn := h.queue.Arguments["x-dead-letter-exchange"].(string)
	if exchange == "" && !hasOwn {
		return delivery.ErrUnroutable
	}
	key, _ := h.queue.Arguments["x-dead-letter-routing-key"].(string)
	return h.pond.route(cmp.Or(exchange, own), stored{msg: h.msg, headers: record.Headers(), routingKey: cmp.Or(key, h.routingKey)})
}
