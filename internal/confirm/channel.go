package confirm

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/semaphore"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
)

// request is a message and what is known of it so far.
type request struct {
	*Message
	answered bool
	err      error
}

func (req *request) answer(err error) { req.answered, req.err = true, err }

// attempt is one publish that awaits its confirm.
type attempt struct {
	*Message
	confirm  *amqp091.DeferredConfirmation
	returned error
}

type channel struct {
	*amqp091.Channel
	capacity *semaphore.Weighted
	// returns has a place for every unconfirmed message, since the library drops a
	// return that it cannot hand over, and the publish would then look like a success.
	returns   chan amqp091.Return
	conn      *amqp091.Connection
	confirmed atomic.Bool // a confirm has come since the watcher last looked
	ended     chan struct{}
	whyEnded  error
	opened    time.Time
	nacked    atomic.Bool

	mu      sync.Mutex
	pending map[*attempt]struct{}
}

func openChannel(ctx context.Context, l *link.Link, size int64) (*channel, error) {
	conn, err := l.Conn(ctx)
	if err != nil {
		return nil, err
	}
	ch, err := link.Await(ctx, func() (*amqp091.Channel, error) {
		ch, err := conn.Channel()
		if err != nil {
			return nil, err
		}
		if err = ch.Confirm(false); ctx.Err() != nil {
			_ = ch.Close() // nobody is waiting for it any more
		}
		return ch, err
	})
	if err != nil {
		return nil, err
	}
	closes := ch.NotifyClose(make(chan *amqp091.Error, 1))
	c := &channel{
		Channel: ch, conn: conn, capacity: semaphore.NewWeighted(size), returns: ch.NotifyReturn(make(chan amqp091.Return, size)),
		pending: map[*attempt]struct{}{}, ended: make(chan struct{}), opened: time.Now(),
	}
	go func() {
		c.whyEnded = cmp.Or(<-closes, amqp091.ErrClosed)
		close(c.ended)
	}()
	return c, nil
}

// isStale is true after a nack. On 3.13, a channel that found a quorum queue full goes on
// refusing for good if the limit is lifted, where a new channel asks the queue again.
func (c *channel) isStale() bool { return c.nacked.Load() && time.Since(c.opened) > time.Second }

// retire closes the shared channel once it owes no answer. A late caller finds it closed, and sends again.
func (c *channel) retire() {
	_ = c.capacity.Acquire(context.Background(), window)
	defer c.capacity.Release(window)
	_ = c.Close()
}

// send publishes all the requests before it waits for any, and answers those it can.
// Its error says why the others have no answer.
func (c *channel) send(ctx context.Context, requests []*request) (err error) {
	var weight int64
	for _, req := range requests {
		weight += req.weight()
	}
	if err := c.capacity.Acquire(ctx, weight); err != nil {
		return err
	}
	attempts := make([]attempt, len(requests))
	c.mu.Lock()
	for i, req := range requests {
		attempts[i].Message = req.Message
		c.pending[&attempts[i]] = struct{}{}
	}
	c.mu.Unlock()

	for i := 0; i < len(attempts) && err == nil; i++ {
		a := &attempts[i]
		a.confirm, err = c.PublishWithDeferredConfirm(a.Exchange, a.RoutingKey, a.mandatory(), false, a.Publishing)
	}
	waitErr := c.awaitConfirms(ctx, attempts)
	c.collect(attempts, requests)
	if waitErr != nil {
		// The unconfirmed keep their share of the capacity, which is what bounds memory under an alarm.
		go func() {
			_ = c.awaitConfirms(context.Background(), attempts)
			c.collect(nil, nil)
			c.capacity.Release(weight)
		}()
		return waitErr
	}
	c.capacity.Release(weight)
	if err != nil { // a dying connection refuses publishes a moment before it closes its channels
		select {
		case <-c.ended:
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
	if c.IsClosed() {
		<-c.ended
		return c.whyEnded
	}
	return err
}

func (c *channel) awaitConfirms(ctx context.Context, attempts []attempt) error {
	for i := range attempts {
		if confirm := attempts[i].confirm; confirm != nil {
			if _, err := confirm.WaitContext(ctx); err != nil {
				return err
			}
			c.confirmed.Store(true)
		}
	}
	return nil
}

// collect answers the requests whose confirms have come. A return precedes its confirm, so
// reading the confirms first and the returns second cannot miss one.
func (c *channel) collect(attempts []attempt, requests []*request) {
	for i := range attempts {
		if confirm := attempts[i].confirm; confirm != nil {
			select {
			case <-confirm.Done():
				if confirm.Acked() {
					requests[i].answer(nil)
				} else if !c.IsClosed() { // a close looks like a nack
					c.nacked.Store(true)
					requests[i].answer(fmt.Errorf("%w: basic.nack (a queue is full or unavailable)", ErrRefused))
				}
			default:
			}
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.returns) > 0 {
		c.markReturned(<-c.returns)
	}
	for i := range attempts {
		delete(c.pending, &attempts[i])
		if attempts[i].returned != nil && requests[i].answered {
			requests[i].answer(attempts[i].returned)
		}
	}
}

// markReturned marks every pending message that the return could be. Returns carry no sequence
// number, and a needless error costs a duplicate where a missed one would cost the message.
func (c *channel) markReturned(r amqp091.Return) {
	err := fmt.Errorf("%w: no queue is bound for exchange %q and routing key %q (%d %s)",
		scheduler.ErrUnroutable, r.Exchange, r.RoutingKey, r.ReplyCode, r.ReplyText)
	for a := range c.pending {
		if a.returned == nil && a.couldBe(&r) {
			a.returned = err
		}
	}
}

func (m *Message) couldBe(r *amqp091.Return) bool {
	if !m.mandatory() || m.RoutingKey != r.RoutingKey || m.Exchange != r.Exchange || !bytes.Equal(m.Body, r.Body) {
		return false
	}
	for key, value := range m.Headers {
		sent, isText := value.(string)
		// The broker's interceptors may rewrite x- headers.
		if back, ok := r.Headers[key].(string); isText && ok && sent != back && !strings.HasPrefix(key, "x-") {
			return false
		}
	}
	return true
}
