package rabbitmq

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/topology"
)

const prepareWait = 5 * time.Second

// subscription is one topic's queue, across any number of channels.
type subscription struct {
	*Subscriber
	link   *link.Link
	queue  *workQueue
	params amqp.BuildTopologyParams
	shared *scheduler.Subscription

	owners      ownerWatch
	lockedOut   bool // by another instance's exclusive consumer
	hadSuspects atomic.Bool
	// lostChannel lasts until the next consumer starts, and resumed is when one last did so.
	lostChannel atomic.Bool
	resumed     atomic.Pointer[time.Time]
}

// open implements [scheduler.Open].
func (s *subscription) open(ctx context.Context, session *scheduler.Session) (scheduler.Channel, error) {
	since := time.Now()
	conn, err := s.buildTopology(ctx)
	if err != nil {
		return nil, err
	}
	if s.lockedOut && s.amqp.Consume.Exclusive { // asking to consume would leave an error in the broker's log
		if queue, err := inspect(ctx, conn, s.queue.name); err == nil && queue.Consumers > 0 {
			return nil, scheduler.ErrStandby
		}
	}
	// A tier with no leader answers no declare, and must not keep its work queue from being read.
	// Each copy declares what it needs anyway.
	preparing, cancel := context.WithTimeout(ctx, prepareWait)
	defer cancel()
	if err := s.queue.prepare(preparing, since); errors.Is(err, topology.ErrDrift) || errors.Is(err, topology.ErrMissing) || errors.Is(err, ErrPermission) {
		return nil, err
	} else if err != nil && ctx.Err() == nil {
		s.shared.Log().Warn("cannot declare every tier yet; consuming anyway", "error", err)
	}
	return link.Await(ctx, func() (scheduler.Channel, error) {
		ch, err := conn.Channel()
		if err != nil {
			return nil, err
		}
		if ctx.Err() != nil { // nobody is waiting for it any more
			return nil, ch.Close()
		}
		return s.newChannel(conn, ch, session), nil
	})
}

func (s *subscription) buildTopology(ctx context.Context) (*amqp091.Connection, error) {
	conn, err := s.link.Conn(ctx)
	if err != nil {
		return nil, err
	}
	return conn, link.Do(ctx, func() error {
		err := link.OnChannel(conn, func(ch *amqp091.Channel) error {
			return topologyBuilder(s.amqp).BuildTopology(ch, s.params, s.amqp, watermill.NewSlogLogger(s.shared.Log()))
		})
		queue := topology.Queue{Name: s.queue.name, Arguments: s.amqp.Queue.Arguments}
		if link.HasCode(err, amqp091.AccessRefused) && topology.Exists(conn, topology.Plan{Queues: []topology.Queue{queue}}) == nil {
			return nil // someone else declares for this login
		}
		return topology.Explain(queue, err)
	})
}

// inspect returns a queue's counts.
func inspect(ctx context.Context, conn *amqp091.Connection, name string) (amqp091.Queue, error) {
	return link.Await(ctx, func() (queue amqp091.Queue, err error) {
		err = link.OnChannel(conn, func(ch *amqp091.Channel) error {
			queue, err = quorum.Count(ch, name, answerTimeout)
			return err
		})
		return queue, err
	})
}
