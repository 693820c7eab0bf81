package ordermodel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cespare/xxhash/v2"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	queueName = "in"
	// As the RabbitMQ transport does where it cannot see a queue's delivery limit.
	copyAtReturns = 3
	deliveryLimit = 20
	backlogQueues = 3
	backlogTTL    = 2 * lostAfter
)

var errCut = errors.New("the connection is cut")

// stored is a job in the broker. Its headers are nil until it has been copied.
type stored struct {
	*job
	headers message.Metadata
	returns int
}

func (s stored) record() delivery.Record { return delivery.ReadRecord(s.headers.Get) }

func (s stored) String() string { return fmt.Sprintf("%s[%s]", s.job, s.record().Ticket) }

// broker is one quorum queue, with its delay queues and its dead letters. The world's lock guards it.
type broker struct {
	returned, ready  []stored // the returned are delivered first
	waiting, expired int
	// Until lagsUntil the backlog queues seem empty, as they can through a node that lags.
	lagsUntil          time.Time
	parked             []stored
	backlogs           [1 + backlogQueues][]*stored
	copies             []stored // all that were ever made
	channels           []*channel
	ordered, everOwned bool
	owner              *channel
	holdUp             time.Duration // of the next copy
}

// channel implements [scheduler.Channel].
type channel struct {
	*instance
	session   *scheduler.Session
	consumers []*consumer
	live      *consumer
	// down and up carry deliveries and acks, in order and a little late.
	down, up *wire
	// Once it is cut nothing crosses it, though neither end may know yet.
	cut, closed bool
}

type consumer struct {
	prefetch int
	unacked  []*fetched
}

func (in *instance) open(_ context.Context, session *scheduler.Session) (scheduler.Channel, error) {
	defer in.lock()()
	if in.dead || time.Now().Before(in.brokerDownUntil) {
		return nil, errCut
	}
	in.channel = &channel{instance: in, session: session, down: &wire{}, up: &wire{}}
	in.channels = append(in.channels, in.channel)
	return in.channel, nil
}

// call makes a round trip, which follows the acks that were sent before it.
func (c *channel) call(do func()) (err error) {
	answered := make(chan struct{})
	c.up.send(c.latency(), func() {
		defer c.lock()()
		if c.cut {
			err = errCut
		} else {
			do()
			c.deliver()
		}
		c.down.send(c.latency(), func() { close(answered) })
	})
	<-answered
	if err != nil {
		<-c.session.Context().Done()
	}
	return err
}

func (c *channel) Consume(_ context.Context, prefetch int) error {
	defer c.step("consuming")
	return c.call(func() {
		c.logf("consumes %d", prefetch)
		c.live = &consumer{prefetch: prefetch}
		c.consumers = append(c.consumers, c.live)
	})
}

func (c *channel) Cancel(_ context.Context, keepOrder bool) (cancelled bool, err error) {
	err = c.call(func() {
		if cancelled = !keepOrder || len(c.live.unacked) >= c.live.prefetch; cancelled {
			c.logf("cancels its consumer")
			c.live = nil
		}
	})
	if !cancelled {
		time.Sleep(20 * ms)
	}
	c.step("cancelled")
	return cancelled, err
}

func (c *channel) Close() { _ = c.call(c.end) }

func (c *channel) Vacant(_ context.Context, ordered bool) (vacant bool, err error) {
	err = c.call(func() {
		c.ordered = c.ordered || ordered
		vacant = (!ordered || c.owner == nil) && !slices.ContainsFunc(c.channels, func(c *channel) bool { return c.live != nil })
	})
	return vacant, err
}

func (c *channel) Ownership(context.Context) (ownership scheduler.Ownership, err error) {
	err = c.call(func() {
		if c.owner != nil {
			ownership = scheduler.Owned
		} else if c.ordered {
			ownership = scheduler.Unowned
		}
	})
	return ownership, err
}

func (c *channel) Own(context.Context) error {
	refusal := scheduler.ErrStandby
	err := c.call(func() {
		if c.owner == nil {
			c.logf("owns the queue")
			c.owner, c.everOwned, refusal = c, true, nil
		}
	})
	if err != nil {
		return err
	}
	return refusal
}

// end returns each consumer's deliveries together, the newest consumer's first. It needs the lock.
func (c *channel) end() {
	if c.closed {
		return
	}
	c.cut, c.closed = true, true
	for _, consumer := range slices.Backward(c.consumers) {
		for _, f := range consumer.unacked {
			if !c.everOwned && c.storeFailed { // so two instances may have been seeking their handler at once
				c.excuse(f.job, "is returned before order began")
			}
			again := f.stored
			if again.returns++; again.returns <= deliveryLimit {
				c.returned = append(c.returned, again)
			}
		}
	}
	if c.consumers != nil {
		c.logf("has lost its channel; returned are %v", slices.Clone(c.returned))
	}
	c.channels = slices.DeleteFunc(c.channels, func(other *channel) bool { return other == c })
	if c.owner == c {
		c.owner = nil
	}
}

// lose cuts the channel now, and lets both ends find out later. It needs the lock.
func (c *channel) lose(after time.Duration) {
	if c == nil || c.cut {
		return
	}
	c.cut = true
	cause := errCut
	if after > 100*ms {
		cause = scheduler.ErrSilent
	}
	time.AfterFunc(after, func() {
		c.session.Lose(cause)
		defer c.lock()()
		c.end()
		c.deliver()
	})
}

// deliver needs the lock.
func (w *world) deliver() {
	for _, c := range w.channels {
		for c.live != nil && len(c.live.unacked) < c.live.prefetch && len(w.returned)+len(w.ready) > 0 {
			from := &w.returned
			if len(w.returned) == 0 {
				from = &w.ready
			}
			f := &fetched{stored: (*from)[0], channel: c, consumer: c.live}
			*from, c.live.unacked = (*from)[1:], append(c.live.unacked, f)
			c.down.send(c.latency(), f.arrive)
		}
	}
}

// publish needs the lock.
func (w *world) publish(s stored) {
	w.ready = append(w.ready, s)
	w.deliver()
}

// fetched implements [scheduler.Fetched].
type fetched struct {
	stored
	channel  *channel
	consumer *consumer
}

func (f *fetched) arrive() {
	unlock := f.channel.lock()
	cut := f.channel.cut
	if !cut {
		f.channel.logf("gets %s, returned %d times", f.stored, f.returns)
	}
	unlock()
	if cut {
		return
	}
	arrival := scheduler.Arrival{Source: scheduler.Resume(queueName, f.headers.Get), Fetched: f, HasID: f.id != "", Expired: !f.record().Due.IsZero()}
	arrival.Redelivered, arrival.Fingerprint = f.returns > 0, xxhash.Sum64String(fmt.Sprint(f.key, f.number, f.headers))
	if arrival.AtRisk = max(0, f.returns-copyAtReturns+1); arrival.AtRisk > 0 {
		arrival.Divert = func(d *scheduler.Delivery) error { return d.PutOff(errors.New("it nears the delivery limit")) }
	}
	f.channel.session.Receive(arrival)
}

func (f *fetched) Received() *message.Message {
	msg := message.NewMessage(f.id, []byte(strconv.Itoa(f.index)))
	msg.Metadata.Set("key", f.key)
	return msg
}

func (f *fetched) Decode() (*message.Message, error) { return f.Received(), nil }

func (f *fetched) Properties() scheduler.Properties { return scheduler.Properties{} }

// copy goes by a connection of its own, so it can be stored when its channel is lost.
func (f *fetched) copy(ctx context.Context, record delivery.Record, store func(stored)) error {
	c := f.channel
	c.step("copying")
	time.Sleep(c.latency())
	unlock := c.lock()
	sent := !c.dead && ctx.Err() == nil && !c.fails(0.02)
	if sent {
		s := stored{job: f.job, headers: record.Headers()}
		c.copies = append(c.copies, s)
		store(s)
	}
	unlock()
	c.step("confirming")
	time.Sleep(c.latency())
	defer c.lock()()
	if !sent || c.dead || c.fails(0.02) {
		return errCut
	}
	return nil
}

func (f *fetched) Delay(ctx context.Context, wait scheduler.Wait, record delivery.Record) error {
	c := f.channel
	return f.copy(ctx, record, func(s stored) {
		c.logf("sends %s to wait %s", s, wait.Delay)
		if !c.everOwned {
			c.excuse(s.job, "has left the queue before order began")
		}
		if c.vanishes && c.fails(0.01) {
			c.excuse(s.job, "vanishes")
			s.gone = true
			return
		}
		if wait.Backlog > 0 {
			c.addToBacklog(wait.Backlog, s)
			return
		}
		for again := true; again; again = c.fails(0.03) {
			c.waiting++
			time.AfterFunc(wait.Delay+c.upTo(30*ms)+c.holdUp, func() {
				defer c.lock()()
				c.waiting--
				c.publish(s)
			})
		}
		c.holdUp = 0
	})
}

func (f *fetched) Park(ctx context.Context, record delivery.Record) error {
	c := f.channel
	return f.copy(ctx, record, func(s stored) {
		c.logf("parks %s: %s", s, record.Reason)
		if strings.Count(record.Reason, "parked behind") > 1 {
			c.failf("%s is parked behind a message that had not failed", s)
		}
		if c.parked = append(c.parked, s); c.continues {
			c.excuse(s.job, "is parked")
		}
	})
}

func (f *fetched) Reject(ctx context.Context, _ string, record delivery.Record) error {
	return f.Park(ctx, record)
}

func (f *fetched) Ack() {
	c := f.channel
	time.Sleep(c.preemption())
	c.up.send(c.latency(), func() {
		defer c.lock()()
		if !c.cut {
			c.logf("has acked %s", f.stored)
			f.consumer.unacked = slices.DeleteFunc(f.consumer.unacked, func(other *fetched) bool { return other == f })
			c.deliver()
		}
	})
	c.step("acking")
}

func (f *fetched) Drop() { f.channel.t.Errorf("%s was dropped", f.stored) }

func (f *fetched) GiveBack() {
	f.channel.t.Errorf("%s was given back, which loses its place", f.stored)
}
