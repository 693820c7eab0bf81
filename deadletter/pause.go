package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/topology"
)

// Pause stops every instance from handling a work queue's messages, until [Client.Resume].
// Running instances follow within a few seconds, and new ones start paused. It returns once the
// pause would survive a broker crash, and may be repeated.
func (c *Client) Pause(ctx context.Context, queue string) error {
	marker := c.config.Scheme.PauseMarker(queue)
	conn, err := c.changePause(ctx, queue, func(conn *amqp091.Connection) error {
		if err := c.checkPausable(conn, queue); err != nil {
			return err
		}
		return topology.Declare(conn, topology.Plan{Queues: []topology.Queue{marker}})
	})
	if err == nil {
		_, err = quorum.Age(ctx, conn, marker.Name)
	}
	if err != nil {
		return fmt.Errorf("pause %.60q: %w", queue, err)
	}
	return nil
}

// Resume undoes [Client.Pause], and does nothing to a queue that is not paused. It does not
// release a handler's brake. The error matches [topology.ErrMissing] if there is no such work
// queue, though any pause of that name has then been lifted.
func (c *Client) Resume(ctx context.Context, queue string) error {
	_, err := c.changePause(ctx, queue, func(conn *amqp091.Connection) error {
		return link.OnChannel(conn, func(ch *amqp091.Channel) error {
			_, err := ch.QueueDelete(c.config.Scheme.PauseMarker(queue).Name, false, false, false)
			return err
		})
	})
	if err != nil {
		return fmt.Errorf("resume %.60q: %w", queue, err)
	}
	return link.Do(ctx, func() error { return c.exists(ctx, queue) })
}

// changePause makes a change and tells the running instances. An interruption waits a moment for both.
func (c *Client) changePause(ctx context.Context, queue string, change func(*amqp091.Connection) error) (*amqp091.Connection, error) {
	if err := queuespec.CheckName(queue); err != nil {
		return nil, fmt.Errorf("the queue's name is %w", err)
	}
	conn, err := c.conn(ctx)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, err
	}
	ctx, cancel := withGrace(ctx)
	defer cancel()
	ctx, cancel = context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	if err := link.Do(ctx, func() error { return change(conn) }); err != nil {
		return nil, err
	}

	counter := c.config.Scheme.PauseCounter()
	if err = link.Do(ctx, func() error { return topology.Declare(conn, topology.Plan{Queues: []topology.Queue{counter}}) }); err == nil {
		c.missingQueues.note(counter.Name, true)
		// A memory alarm lets a connection's first message through, if it has no body.
		fresh := link.New(link.Config{URLs: []string{c.config.URL}, AMQP: c.config.AMQP, Logger: slog.New(slog.DiscardHandler)}, "pause")
		defer fresh.Close()
		err = confirm.NewSender(fresh).Send(ctx, confirm.Message{RoutingKey: counter.Name, DeliveryMode: amqp091.Persistent})[0]
	}
	if err != nil {
		return nil, fmt.Errorf("it is done, but running instances may not know, so try again: use queue %q: %w", counter.Name, err)
	}
	return conn, nil
}

// checkPausable refuses a queue whose consumers would go on. Only a subscription that
// watches for pauses declares a suspects queue.
func (c *Client) checkPausable(conn *amqp091.Connection, queue string) error {
	return link.OnChannel(conn, func(ch *amqp091.Channel) error {
		q, err := countQueue(ch, queue, recountTimeout)
		if link.HasCode(err, amqp091.ResourceLocked) {
			return fmt.Errorf("queue %q is exclusive to one process; use Pond.Pause there", queue)
		}
		if !errors.Is(err, ErrStalled) && (err != nil || q.Consumers == 0) { // an overload is a likely reason to pause
			return err
		}
		suspects := c.config.Scheme.Suspects(queue).Name
		if _, err = inspect(ch, suspects); errors.Is(err, topology.ErrMissing) {
			return fmt.Errorf("the consumers of queue %q would not stop: there is no %q, so it is an auto-delete queue, or they do not use Millpond with this naming scheme", queue, suspects)
		}
		return err
	})
}

// paused reports which of the work queues are.
func (s *survey) paused(ctx context.Context, queues []string) map[string]bool {
	paused := map[string]bool{}
	var pauses Depth
	if s.partial {
		if pauses = s.optional(ctx, s.Scheme.PauseCounter().Name, byAsking); pauses.Messages == 0 && !pauses.Unknown {
			return paused
		}
	}
	for _, queue := range queues {
		marker := s.Scheme.PauseMarker(queue).Name
		_, paused[queue] = s.listed[marker]
		// A marker that was missing is still missing, unless there has been another pause.
		if key := fmt.Sprint(marker, "\n", pauses.Messages); s.partial && !s.missingQueues.recent(key) {
			if paused[queue] = s.depth(ctx, marker, byAsking).Exists; s.err == nil {
				s.missingQueues.note(key, paused[queue])
			}
		}
	}
	return paused
}
