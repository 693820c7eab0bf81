package rabbitmq

import (
	"context"
	"errors"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

const (
	takeTokenTimeout = 2 * time.Second
	// A token that is evidence is kept this long after the last redelivery, since more may follow.
	keepTokenFor = time.Second
	// What an outage has returned is taken to be fetched within this time of the next consumer's start.
	afterOutage = time.Minute
)

// followsOutage reports that this process has just lost a channel and lived. Other instances
// may well have too, so what is redelivered now is no evidence of a crash.
func (c *channel) followsOutage() bool {
	resumed := c.resumed.Load()
	return resumed != nil && time.Since(*resumed) < afterOutage
}

// crashCounter tells crashes from deploys and reconnects, which redeliver messages just the same.
//
// While a channel has redeliveries unsettled, it also keeps a token from the queue's crash
// counter unacked. It acks the token once they are settled, or at a clean stop, and a process
// that has only lost its connection replaces those that it finds. So the token's delivery count
// is how many processes in a row have died with redeliveries in their hands.
type crashCounter struct {
	channel *channel

	mu        sync.Mutex
	held      *token // nil while there are no redeliveries
	unsettled int
	idle      *time.Timer
}

type token struct {
	crashes int
	// uncounted is set where the login can neither declare nor use the queue.
	uncounted bool
	on        *amqp091.Channel // nil if none could be had
	tag       uint64
}

// isEvidence counts the crash that led to the redeliveries too.
func (t token) isEvidence() bool { return 1+t.crashes >= crashesToSuspect }

// begin notes a redelivery, which must be followed by end once it is settled.
func (c *crashCounter) begin() token {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unsettled++; c.held == nil {
		c.held = c.take()
	}
	return *c.held
}

func (c *crashCounter) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unsettled--; c.unsettled > 0 {
		return
	}
	if c.idle != nil {
		c.idle.Stop()
	}
	var keep time.Duration
	if c.held.isEvidence() || c.held.on == nil {
		keep = keepTokenFor
	}
	c.idle = time.AfterFunc(keep, func() {
		c.channel.acks.flush()
		c.mu.Lock()
		idle := c.held
		if c.unsettled > 0 {
			idle = nil
		} else {
			c.held = nil
		}
		c.mu.Unlock()
		c.ack(idle)
	})
}

func (c *crashCounter) close() {
	c.mu.Lock()
	held := c.held
	c.held = &token{} // for the deliveries that are still on their way
	c.mu.Unlock()
	c.ack(held)
}

func (c *crashCounter) ack(t *token) {
	if t != nil && t.on != nil { // if these fail, there has been an outage and the token will be replaced
		_ = t.on.Ack(t.tag, false)
		_ = t.on.Close()
	}
}

// take goes without a token, and leaves a crash uncounted, rather than hold the deliveries up for long.
func (c *crashCounter) take() *token {
	ctx, cancel := context.WithTimeout(c.channel.session.Context(), takeTokenTimeout)
	defer cancel()
	t, err := link.Await(ctx, func() (*token, error) {
		t, err := c.fetch(ctx, time.Time{})
		if link.HasCode(err, amqp091.NotFound) {
			t, err = c.fetch(ctx, time.Now())
		}
		if ctx.Err() != nil {
			c.ack(t)
		}
		return t, err
	})
	if errors.Is(err, topology.ErrMissing) || link.HasCode(err, amqp091.AccessRefused) {
		c.channel.shared.Log().Warn("cannot tell a crash from a restart, so redelivered messages go to the back of their queue", "error", err)
		return &token{uncounted: true}
	} else if err != nil {
		return &token{}
	}
	return t
}

func (c *crashCounter) fetch(ctx context.Context, declaredSince time.Time) (_ *token, err error) {
	client := c.channel.client
	queue := client.config.Scheme.CrashCounter(c.channel.queue.name)
	if _, err := client.declarer.queues(ctx, declaredSince, queue); err != nil {
		return nil, err
	}
	ch, err := c.channel.conn.Channel()
	if err != nil {
		return nil, err
	}
	for err == nil {
		var d amqp091.Delivery
		var found bool
		switch d, found, err = ch.Get(queue.Name, false); {
		case err != nil:
		case !found: // another instance may take this one first
			err = client.sender.Send(ctx, confirm.Message{RoutingKey: queue.Name, Body: []byte("token")})[0]
		case d.Redelivered && c.channel.followsOutage():
			err = d.Ack(false)
		default:
			crashes, _ := wire.Redeliveries(&d)
			return &token{crashes: crashes, on: ch, tag: d.DeliveryTag}, nil
		}
	}
	_ = ch.Close()
	return nil, err
}
