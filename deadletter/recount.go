package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/topology"
)

// ErrStalled means that a queue exists but does not answer, so what it holds is unknown.
var ErrStalled = quorum.ErrStalled

const recountTimeout = 5 * time.Second

// recounter tells an empty queue from a stalled one. A passive declare answers "no messages,
// no consumers" for both.
//
// It has a connection of its own, made on first use, since the broker closes the whole
// connection of a client that consumes from a queue with no leader.
type recounter struct{ link *link.Link }

func (c *Client) newRecounter() recounter {
	config := link.Config{URLs: []string{c.config.URL}, AMQP: c.config.AMQP, Logger: slog.New(slog.DiscardHandler)}
	return recounter{link.New(config, "recount")}
}

func (r recounter) close() { r.link.Close() }

// recount takes the answer of a passive declare and returns one that can be trusted, or an
// error that matches [ErrStalled]. A message that arrives meanwhile may be delivered and returned.
func (r recounter) recount(ctx context.Context, q amqp091.Queue) (amqp091.Queue, error) {
	if q.Messages > 0 || q.Consumers > 0 {
		return q, nil
	}
	connecting, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := r.link.Conn(connecting)
	if err != nil {
		return q, err
	}
	counting, cancel := context.WithTimeout(ctx, recountTimeout)
	defer cancel()
	counted, err := link.Await(counting, func() (counted amqp091.Queue, err error) {
		err = link.OnChannel(conn, func(ch *amqp091.Channel) error {
			counted, err = countAsConsumer(counting, ch, q.Name)
			return err
		})
		return counted, err
	})
	switch {
	case err == nil || errors.Is(err, topology.ErrMissing):
		return counted, err
	case ctx.Err() != nil:
		return q, ctx.Err()
	case counting.Err() != nil:
		err = fmt.Errorf("no count came in %s", recountTimeout)
	}
	return q, fmt.Errorf("queue %q %w; it may have no leader or be overloaded (%w)", q.Name, ErrStalled, err)
}

// countAsConsumer knows a real answer by finding its own consumer in it. It first waits for a prompt one, since
// consumers must not pile up on a queue that is only slow: once it caught up, each would use up a delivery of a message.
func countAsConsumer(ctx context.Context, ch *amqp091.Channel, name string) (amqp091.Queue, error) {
	q, err := countQueue(ch, name, recountTimeout)
	if err = cmp.Or(err, ctx.Err()); err != nil || q.Messages > 0 || q.Consumers > 0 {
		return q, err
	}
	const tag = "millpond-recount"
	deliveries, err := link.Consume(ch, name, tag, 1)
	if link.HasCode(err, amqp091.AccessRefused) { // a login that may only count has the prompt answer to go by
		return q, nil
	}
	for err == nil && q.Consumers == 0 {
		q, err = countQueue(ch, name, recountTimeout)
		err = cmp.Or(err, ctx.Err())
	}
	if err != nil {
		return q, err
	}
	if err := ch.Cancel(tag, false); err != nil {
		return q, err
	}
	for range deliveries {
		q.Messages++
	}
	q.Consumers--
	return q, nil
}
