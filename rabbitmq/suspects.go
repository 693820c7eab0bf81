package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// A crash returns every prefetched message, and says nothing of which one caused it. So after
// three crashes in a row they move to the suspects queue. From there each is fetched and run
// alone, and only a crash that happens then counts toward parking it.
const (
	crashesToSuspect = 3
	crashesToPark    = 3
	// A record with this many suspicions is a suspect's.
	suspicionsOfASuspect = 2

	suspectsPoll = 15 * time.Second // for those that another instance left
)

var (
	errUnsettled = errors.New("it was delivered before and left unsettled")
	errCrashes   = fmt.Errorf("the process died %d times while this message ran alone", crashesToPark)
)

// divertIfSuspect leaves a redelivery to run in place, unless there is evidence against it
// or its queue would soon drop it.
func (c *channel) divertIfSuspect(arrival *scheduler.Arrival, f *fetched, d *amqp091.Delivery) {
	if !f.suspected || c.queue.ephemeral() {
		return
	}
	returns, exact := wire.Redeliveries(d)
	if past := returns - c.queue.returnsToCopy(); exact && d.Redelivered {
		arrival.AtRisk, arrival.MustNotReturn = max(0, past+1), past >= -1
	}
	// A healthy message with huge headers must not be parked for want of room for a copy's.
	if wire.Check(wire.Publishing(f.Delivery), wire.NewBudget(c.client.frameSize)) != nil {
		return
	}
	record, needsCopy := &arrival.Record, arrival.AtRisk > 0
	if d.Redelivered {
		f.onSettled = c.crashes.end
		switch token := c.crashes.begin(); {
		case token.uncounted: // every redelivery may be a crash, and on a classic queue only a copy counts it
			record.Suspicions = max(record.Suspicions, min(record.Suspicions+returns, suspicionsOfASuspect))
			needsCopy = needsCopy || !exact
		case token.isEvidence() && (!exact || returns >= crashesToSuspect):
			record.Suspicions = max(record.Suspicions, suspicionsOfASuspect)
		case needsCopy && c.followsOutage(): // so that its next failure counts
			record.Suspicions = max(record.Suspicions, 1)
		case needsCopy: // which would hide the crashes that are yet to make evidence
			record.Suspicions = max(record.Suspicions, min(record.Suspicions+1+token.crashes, suspicionsOfASuspect))
		}
	}
	switch {
	case record.Suspicions >= suspicionsOfASuspect:
		c.suspects.expect(f)
		arrival.Divert = func(d *scheduler.Delivery) error {
			f.toSuspects, f.waitUntilDurable = true, true
			return d.Delay(delivery.PutOff, errUnsettled, scheduler.Wait{}, d.Record)
		}
	case needsCopy:
		arrival.Divert = func(d *scheduler.Delivery) error { return d.PutOff(errUnsettled) }
	}
}

// suspectRunner fetches suspects on the subscription's own channel, so that they stop when it does.
type suspectRunner struct {
	channel   *channel
	wake      chan struct{}
	moving    atomic.Int32
	unsettled sync.Map // *fetched → delivery.Record
}

// expect starts no suspect between f's copy and its ack, where a crash would leave both.
func (r *suspectRunner) expect(f *fetched) {
	r.moving.Add(1)
	r.channel.hadSuspects.Store(true)
	before := f.onSettled
	f.onSettled = func() {
		if before != nil {
			before()
		}
		r.channel.acks.flush()
		r.moving.Add(-1)
		select {
		case r.wake <- struct{}{}:
		default:
		}
	}
}

// anyUnsettled reports a delivery on the channel that is not its consumer's.
func (r *suspectRunner) anyUnsettled() bool {
	for range r.unsettled.Range {
		return true
	}
	return false
}

// run lasts as long as the session.
func (r *suspectRunner) run() {
	c, ctx := r.channel, r.channel.session.Context()
	for !c.queue.ephemeral() {
		wait := time.Second
		if c.active.Load() && r.forEach(ctx, r.runOne) == nil {
			wait = suspectsPoll
		}
		select {
		case <-r.wake:
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
	}
}

// forEach calls next until that finds no suspect, if there are any.
func (r *suspectRunner) forEach(ctx context.Context, next func(context.Context) (found bool, err error)) error {
	c := r.channel
	waiting, err := inspect(ctx, c.conn, c.client.config.Scheme.Suspects(c.queue.name).Name)
	if link.HasCode(err, amqp091.NotFound) {
		return nil // the next suspect has it declared again
	}
	for more := waiting.Messages > 0; more && err == nil; {
		c.hadSuspects.Store(true)
		if err = c.client.awaitPublishing(ctx); err == nil {
			more, err = next(ctx)
		}
	}
	return err
}

func (r *suspectRunner) runOne(ctx context.Context) (found bool, err error) {
	if r.moving.Load() > 0 {
		return false, nil
	}
	return r.channel.session.RunAlone(func() (*scheduler.Arrival, error) {
		// Asked again, since the wait for a turn can be long, but briefly, since handlers are held back.
		briefly, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		if err := r.channel.client.awaitPublishing(briefly); err != nil {
			return nil, err
		}
		r.channel.acks.flush() // a crash must not repeat the calls that have ended
		return r.fetch(ctx)
	})
}

// fetch returns nil if there is no suspect.
func (r *suspectRunner) fetch(ctx context.Context) (*scheduler.Arrival, error) {
	c := r.channel
	return link.Await(ctx, func() (*scheduler.Arrival, error) {
		c.calls.Lock()
		d, found, err := c.ch.Get(c.client.config.Scheme.Suspects(c.queue.name).Name, false)
		c.calls.Unlock()
		if !found {
			return nil, err
		}
		arrival, f := c.arrive(&d)
		if crashes, _ := wire.Redeliveries(&d); crashes > 0 && c.followsOutage() { // only a copy starts the count again
			arrival.Divert = func(d *scheduler.Delivery) error { return d.PutOff(errUnsettled) }
		} else if arrival.Record.Suspicions += crashes; arrival.Record.Suspicions >= suspicionsOfASuspect+crashesToPark {
			f.waitUntilDurable = true
			arrival.Divert = func(d *scheduler.Delivery) error { return d.Park(errCrashes) }
		}
		r.unsettled.Store(f, arrival.Record)
		f.onSettled = func() {
			r.unsettled.Delete(f)
			c.acks.flush()
		}
		return &arrival, nil
	})
}

// handBack copies suspects to the work queue as they are, so that closing the channel adds no
// suspicion. At a stop that goes for the untried ones too, since the release that comes next
// may be a rollback that knows of no suspects queue.
func (r *suspectRunner) handBack() {
	c := r.channel
	if !c.hadSuspects.Load() || !c.session.EndedCleanly() {
		return
	}
	ctx, cancel := context.WithTimeout(c.client.openCtx, quorum.SafeAge+scheduler.CloseGrace)
	defer cancel()
	if c.session.Stopping() && c.active.Load() {
		const batch = 100 // what is fetched and then not copied in time counts as a crash
		fetched := 0
		_ = r.forEach(ctx, func(ctx context.Context) (bool, error) {
			arrival, err := r.fetch(ctx)
			if fetched++; fetched%batch == 0 {
				r.copyUnsettled()
			}
			return arrival != nil, err
		})
	}
	r.copyUnsettled()
}

func (r *suspectRunner) copyUnsettled() {
	ctx, cancel := context.WithTimeout(r.channel.client.openCtx, quorum.SafeAge+scheduler.CloseGrace)
	defer cancel()
	var copying sync.WaitGroup
	for key, record := range r.unsettled.Range {
		f := key.(*fetched)
		copying.Go(func() {
			durable := copier{arrival: f.arrival, queue: f.queue, waitUntilDurable: true}
			if durable.Delay(ctx, scheduler.ShortWait(), record.(delivery.Record)) == nil {
				f.Ack()
			}
		})
	}
	copying.Wait()
}

// awaitPublishing waits until the broker answers a message, here one that goes nowhere. A
// suspect fetched while no copy can be stored would go back unsettled, and that counts as a crash.
func (c *Client) awaitPublishing(ctx context.Context) error {
	probe := amqp091.Publishing{Body: []byte{0}} // an alarm lets a first message through if it has no body
	err := c.sender.Send(ctx, confirm.Message{AllowUnroutable: true, Publishing: probe})[0]
	if errors.Is(err, confirm.ErrRefused) {
		return nil
	}
	return err
}
