package rabbitmq

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/topology"
)

const (
	pauseCountTimeout = 2 * time.Second
	alarmPoll         = 100 * time.Millisecond
)

// pauseCounter says when pause markers may have changed.
type pauseCounter struct {
	client *Client
	// asking is held through a call, which a queue with no leader may never answer.
	asking atomic.Bool

	declaredOn *amqp091.Connection
	refusedOn  *amqp091.Connection
	count      int
}

// changed errs towards true. So a false count, as from a queue with no leader, costs only a look.
func (p *pauseCounter) changed() bool {
	ctx, cancel := context.WithTimeout(p.client.openCtx, pauseCountTimeout)
	defer cancel()
	conn, err := p.client.control.Conn(ctx)
	if err != nil || !p.asking.CompareAndSwap(false, true) {
		return true
	}
	changed, err := link.Await(ctx, func() (bool, error) {
		defer p.asking.Store(false)
		return p.read(conn)
	})
	return changed || err != nil
}

func (p *pauseCounter) read(conn *amqp091.Connection) (changed bool, err error) {
	if conn == p.refusedOn { // the broker would log each refusal
		return true, nil
	}
	counter := p.client.config.Scheme.PauseCounter()
	if changed = conn != p.declaredOn; changed {
		err = topology.Declare(conn, topology.Plan{Queues: []topology.Queue{counter}})
	}
	var queue amqp091.Queue
	if err == nil {
		queue, err = inspect(p.client.openCtx, conn, counter.Name)
	}
	if link.HasCode(err, amqp091.AccessRefused) || link.HasCode(err, amqp091.PreconditionFailed) || errors.Is(err, topology.ErrDrift) {
		p.refusedOn = conn
		p.client.config.Logger.Warn("cannot use the pause counter, so pauses are looked for every second, with publishes that the broker counts as unroutable", "queue", counter.Name, "error", err)
	}
	if err != nil {
		p.declaredOn = nil
		return true, err
	}
	changed = changed || queue.Messages != p.count
	p.declaredOn, p.count = conn, queue.Messages
	return changed, nil
}

// hasMarker reports whether a pause marker exists.
func (c *Client) hasMarker(name string) (bool, error) {
	var exists atomic.Bool
	_, err := c.declarer.inTurn(func(control *amqp091.Connection) error {
		if !c.publish.Alarmed() {
			if routed, err := c.isRouted(name); !c.publish.Alarmed() {
				exists.Store(routed)
				return err
			}
		}
		// An alarm blocks publishing, and only a resume may be able to end it.
		_, err := inspect(c.openCtx, control, name)
		if exists.Store(err == nil || errors.Is(err, quorum.ErrStalled)); exists.Load() || link.HasCode(err, amqp091.NotFound) {
			return nil
		}
		return err
	})
	return exists.Load(), err
}

// isRouted publishes to a queue that keeps nothing, and gives up if there is an alarm. Unlike a
// passive declare, that leaves no error in the broker's log, and needs no permission on the queue.
func (c *Client) isRouted(queue string) (bool, error) {
	ctx, cancel := context.WithTimeout(c.openCtx, declareTimeout)
	defer cancel()
	go func() {
		defer cancel()
		for !c.publish.Alarmed() {
			if scheduler.Sleep(ctx, alarmPoll) != nil {
				return
			}
		}
	}()
	returned := make(chan amqp091.Return, 1)
	err := c.publish.OnChannel(ctx, func(ch *amqp091.Channel) error {
		ch.NotifyReturn(returned)
		if err := ch.Publish("", queue, true, false, amqp091.Publishing{Expiration: "0"}); err != nil {
			return err
		}
		return ch.Qos(0, 0, false) // its answer follows any return
	})
	return len(returned) == 0, err
}
