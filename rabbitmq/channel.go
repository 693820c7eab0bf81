package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"uuid"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
)

// fillWait is time for the deliveries to arrive that the last acks made room for.
const fillWait = 20 * time.Millisecond

const raiseTimeout = "raise consumer_timeout in rabbitmq.conf, or consumer-timeout in the queue's policy, above the longest job"

var errCancelled = fmt.Errorf("the broker cancelled the consumer: its queue was deleted or moved or, from RabbitMQ 4.3, %w (if so, %s)",
	scheduler.ErrConsumerTimeout, raiseTimeout)

// channel is a subscription's time on one AMQP channel. It implements [scheduler.Channel].
type channel struct {
	*subscription
	conn    *amqp091.Connection
	ch      *amqp091.Channel
	session *scheduler.Session
	opened  time.Time
	// closed ends once the channel has returned its deliveries.
	closed   context.Context
	acks     acker
	crashes  crashCounter
	suspects suspectRunner
	// active is set once the broker is known to give this channel the queue's messages.
	active atomic.Bool

	// The client library cannot tell whose answer it has if two calls wait on one channel.
	calls sync.Mutex

	consumers int
	consumer  *consumer
	watching  sync.Once
}

type consumer struct {
	tag       string
	cancelled atomic.Bool
	ended     chan struct{}
}

func (s *subscription) newChannel(conn *amqp091.Connection, ch *amqp091.Channel, session *scheduler.Session) *channel {
	c := &channel{subscription: s, conn: conn, ch: ch, session: session, opened: time.Now(), acks: acker{channel: ch}}
	c.crashes.channel, c.suspects.channel, c.suspects.wake = c, c, make(chan struct{}, 1)
	var markClosed context.CancelFunc
	c.closed, markClosed = context.WithCancel(context.Background())
	closed := ch.NotifyClose(make(chan *amqp091.Error, 1))
	go func() {
		defer markClosed()
		reason := <-closed
		cause := explainClose(cmp.Or(reason, amqp091.ErrClosed))
		if (reason != nil || conn.IsClosed()) && !errors.Is(cause, scheduler.ErrStandby) {
			s.lostChannel.Store(true)
		}
		session.Lose(cause)
	}()
	return c
}

func explainClose(err *amqp091.Error) error {
	switch {
	case err.Code == amqp091.PreconditionFailed && strings.Contains(err.Reason, "timed out"):
		return fmt.Errorf("%w; %s: %w", scheduler.ErrConsumerTimeout, raiseTimeout, err)
	case !err.Server && strings.Contains(err.Reason, "timeout"):
		return fmt.Errorf("%w: %w", scheduler.ErrSilent, err)
	case err.Code == amqp091.AccessRefused && strings.Contains(err.Reason, "exclusive use"):
		return fmt.Errorf("%w: %w", scheduler.ErrStandby, err)
	}
	return err
}

func (c *channel) Consume(ctx context.Context, prefetch int) error {
	config := c.amqp.Consume
	next := &consumer{tag: cmp.Or(config.Consumer, "millpond-"+uuid.New().String()), ended: make(chan struct{})}
	if c.consumers++; c.consumers > 1 { // a quorum queue mistakes a reused tag for the cancelled consumer
		next.tag = fmt.Sprintf("%.240s-%d", next.tag, c.consumers)
	}
	if c.consumer = next; c.lostChannel.Swap(false) {
		c.resumed.Store(new(time.Now()))
	}
	c.acks.startConsumer(prefetch, c.session.Slots())
	standsBy := false
	if amqpconfig.HasSingleActiveConsumer(c.amqp) {
		// The broker does not say which consumer is active, but the first one is.
		queue, err := inspect(ctx, c.conn, c.queue.name)
		standsBy = err != nil || queue.Consumers > 0
		c.session.SetStandby(standsBy)
	}

	err := link.Do(ctx, func() error {
		c.calls.Lock()
		defer c.calls.Unlock()
		// Never global, which quorum queues refuse.
		if err := c.ch.Qos(prefetch, 0, false); err != nil {
			return err
		}
		deliveries, err := c.ch.Consume(c.queue.name, next.tag, false, config.Exclusive, config.NoLocal, false, config.Arguments)
		if err == nil {
			go c.receive(next, deliveries)
		}
		return err
	})
	if refusal, ok := errors.AsType[*amqp091.Error](err); ok {
		err = explainClose(refusal)
	}
	if c.lockedOut = errors.Is(err, scheduler.ErrStandby); err != nil {
		return err
	}
	if !standsBy {
		c.active.Store(true)
	}
	c.watching.Do(func() { go c.suspects.run() })
	return nil
}

func (c *channel) receive(from *consumer, deliveries <-chan amqp091.Delivery) {
	defer close(from.ended)
	for d := range deliveries {
		c.active.Store(true)
		arrival, f := c.arrive(&d)
		c.divertIfSuspect(&arrival, f, &d)
		c.session.Receive(arrival)
	}
	if !from.cancelled.Load() && !c.ch.IsClosed() {
		c.session.Lose(errCancelled)
	}
}

// Cancel can keep the order only while the consumer's prefetch is used up. A quorum queue
// requeues a delivery that the cancel has overtaken, and before 4.0 that is to the back.
func (c *channel) Cancel(ctx context.Context, keepOrder bool) (bool, error) {
	defer c.acks.resume()
	for began := time.Now(); (!c.acks.suspend() || c.suspects.anyUnsettled()) && keepOrder; time.Sleep(time.Millisecond) {
		if time.Since(began) > fillWait {
			return false, nil
		}
	}
	last := c.consumer
	last.cancelled.Store(true)
	err := link.Do(ctx, func() error {
		c.calls.Lock()
		err := c.ch.Cancel(last.tag, false)
		c.calls.Unlock()
		if err == nil {
			<-last.ended
			c.acks.requeueGivenBack()
		}
		return err
	})
	return err == nil, err
}

func (c *channel) Close() {
	c.suspects.handBack()
	c.acks.flush()
	ctx, cancel := context.WithTimeout(context.Background(), scheduler.CloseGrace)
	defer cancel()
	_ = link.Do(ctx, func() error {
		c.crashes.close()
		c.calls.Lock()
		defer c.calls.Unlock()
		return c.ch.Close()
	})
}
