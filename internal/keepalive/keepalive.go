// Package keepalive keeps a broker policy's "expires" from deleting Millpond's idle queues.
//
// Neither publishing nor declaring counts as use of a quorum queue; only reading does. A message
// that is read and returned comes nearer to a delivery limit, which a policy may have lowered.
// So each kind of queue is read in the way that costs its messages nothing.
package keepalive

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/letter"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

// Interval is how often to call [Keeper.Renew].
const Interval = 30 * time.Second

const (
	queueTimeout = 10 * time.Second
	deliveryWait = time.Second
	// The broker logs an error for each look at a missing queue, which may yet be declared again.
	missingFor = 5 * time.Minute
	// A tier's message is left alone for this share of its delay, times the reads it has had.
	// That keeps a few instances together under RabbitMQ 4's default limit of 20 deliveries.
	tierShare = 32
)

// Keeper knows the queues to keep.
type Keeper struct {
	// A connection of its own, since the broker closes one that reads a queue with no leader.
	link   *link.Link
	logger *slog.Logger

	mu     sync.Mutex
	queues map[string]*queue
}

// queue's state belongs to Renew.
type queue struct {
	topology.Queue
	restUntil    time.Time // while it has messages
	missingUntil time.Time
	cannotCopy   bool // until it is next empty
}

// New returns a keeper that connects when it first has something to do.
func New(config link.Config) *Keeper {
	logger := config.Logger
	config.Logger = slog.New(slog.DiscardHandler)
	return &Keeper{link: link.New(config, "keep-alive"), logger: logger, queues: map[string]*queue{}}
}

// Close ends the connection.
func (k *Keeper) Close() { k.link.Close() }

// Add keeps these queues from now on. One that is given
// with no arguments is read only while it is empty.
func (k *Keeper) Add(queues ...topology.Queue) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, q := range queues {
		if k.queues[q.Name] == nil {
			k.queues[q.Name] = &queue{Queue: q}
		}
	}
}

// Renew reads each queue once. It must not be called concurrently.
func (k *Keeper) Renew(ctx context.Context) {
	k.mu.Lock()
	queues := slices.Collect(maps.Values(k.queues))
	k.mu.Unlock()
	for _, q := range queues {
		if time.Now().After(q.missingUntil) && !k.renew(ctx, q) {
			return
		}
	}
}

func (k *Keeper) renew(ctx context.Context, q *queue) (connected bool) {
	ctx, cancel := context.WithTimeout(ctx, queueTimeout)
	defer cancel()
	conn, err := k.link.Conn(ctx)
	if err != nil {
		return false
	}
	defer context.AfterFunc(ctx, func() { k.link.Drop(conn, ctx.Err()) })()
	err = link.OnChannel(conn, q.read) // closing the channel returns a message to the front
	switch {
	case link.HasCode(err, amqp091.NotFound):
		q.missingUntil = time.Now().Add(missingFor)
	case err != nil:
		k.logger.Debug("cannot keep a queue from expiring", "queue", q.Name, "error", err)
	}
	return true
}

func (q *queue) read(ch *amqp091.Channel) error {
	state, err := ch.QueueDeclarePassive(q.Name, true, false, false, false, nil)
	if err != nil || state.Consumers > 0 {
		return err
	}
	ttl, waits := management.Number(q.Arguments, "x-message-ttl")
	delay := time.Duration(ttl) * time.Millisecond
	_, consumed := q.Arguments["x-delivery-limit"]
	switch {
	case state.Messages == 0:
		q.cannotCopy = false
	case q.Arguments == nil:
		return nil
	case !waits:
		return q.replaceFirst(ch)
	case consumed: // a suspect's deliveries are counted as crashes
		return nil
	case q.Arguments["x-dead-letter-routing-key"] == nil && delay > Interval:
		return nil // past the limit, a delayed publish would arrive early; a retry is only put back
	case time.Now().Before(q.restUntil):
		return nil
	}
	d, got, err := ch.Get(q.Name, false)
	if got {
		reads, _ := wire.Redeliveries(&d)
		q.restUntil = time.Now().Add(delay / tierShare * time.Duration(min(reads+1, tierShare)))
	}
	return err
}

// replaceFirst reads a parked message and puts a confirmed copy in its place. It reads as a
// consumer, so that someone who begins to list the DLQ waits for it.
func (q *queue) replaceFirst(ch *amqp091.Channel) error {
	if q.cannotCopy {
		return nil
	}
	if err := errors.Join(ch.Qos(1, 0, false), ch.Confirm(false)); err != nil {
		return err
	}
	const tag = "millpond-keep-alive"
	deliveries, err := ch.Consume(q.Name, tag, false, false, false, false, nil)
	if err != nil {
		return err
	}
	var d amqp091.Delivery
	select {
	case d = <-deliveries:
	case <-time.After(deliveryWait):
	}
	if d.Acknowledger == nil {
		return nil
	}
	q.cannotCopy = true // each try that fails uses up a delivery
	l := letter.Read(d)
	p := wire.Detach(wire.Publishing(d), l.Exchange, l.RoutingKey)
	if deaths, ok := d.Headers["x-death"]; ok {
		p.Headers["x-death"] = deaths
	}
	if err := wire.Check(p, wire.ParkedBudget(link.UsualFrameSize)); err != nil {
		return err
	}
	// If the queue has gone, so has the original, and the copy need not be mandatory.
	confirmation, err := ch.PublishWithDeferredConfirm("", q.Name, false, false, p)
	if err != nil {
		return err
	}
	if !confirmation.Wait() {
		return errors.New("the queue refused a copy of its first message")
	}
	q.cannotCopy = false
	return errors.Join(ch.Cancel(tag, false), d.Ack(false))
}
