// Package brake stops a handler from fetching while something that it needs is down, so
// that a backlog keeps its retries.
//
// It belongs inside the retry middleware. While it is closed a failure is put off and
// spends no retry, and every other failure passes through. Alone, it only pauses.
package brake

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

var errClosed = errors.New("the handler is paused")

type state int

const (
	open    state = iota
	paused        // by hand, until Resume
	tripped       // waiting for the next probe
	seeking       // the next message is the probe
	probing       // the probe is running
)

var flows = [...]delivery.Flow{
	open: delivery.FlowFull, paused: delivery.FlowNone, tripped: delivery.FlowNone,
	seeking: delivery.FlowOne, probing: delivery.FlowOne,
}

// Brake is one handler's brake.
type Brake struct {
	config    Config
	onOutcome func(delivery.Outcome)

	mu             sync.Mutex
	state          state
	epoch          int                      // changes with the state, so that a stale timer or probe can tell
	steered        []*delivery.Subscription // several if routers share a handler's name
	handler, queue string
	failing        map[string]bool
	lastProbe      string
	wait           time.Duration
	unreported     []delivery.Outcome
	reporting      bool // one reporter at a time keeps them in order
}

// New returns an open brake for one handler, or what is wrong with config.
// onOutcome, which may be nil, hears when it closes and opens.
func New(config Config, onOutcome func(delivery.Outcome)) (*Brake, error) {
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}
	return &Brake{config: config, onOutcome: onOutcome, failing: map[string]bool{}}, nil
}

// Pause stops fetching until [Brake.Resume]. Running handlers finish.
func (b *Brake) Pause() {
	defer b.lock()()
	b.set(paused, nil)
}

// Resume opens the brake, however it was closed.
func (b *Brake) Resume() {
	defer b.lock()()
	b.set(open, nil)
}

// Middleware is the brake's message.HandlerMiddleware.
func (b *Brake) Middleware(next message.HandlerFunc) message.HandlerFunc {
	return delivery.Wrap(func(d *delivery.Delivery, msg *message.Message) ([]*message.Message, error) {
		epoch, admitted := b.admit(d, msg)
		if !admitted {
			return nil, d.PutOff(errClosed)
		}
		outputs, err := d.Call(next, msg)
		return d.Then(outputs, err, func(err error) error {
			if b.observe(d, epoch, err) {
				return d.PutOff(err)
			}
			return err
		})
	})
}

// admit makes a subscriber that cannot stop fetching wait here instead.
func (b *Brake) admit(d *delivery.Delivery, msg *message.Message) (epoch int, admitted bool) {
	for {
		b.mu.Lock()
		b.handler, b.queue = d.Subscription.Handler(), d.Subscription.Queue
		if d.Owned() && !slices.Contains(b.steered, d.Subscription) {
			b.steered = append(b.steered, d.Subscription)
			d.Subscription.SetFlow(flows[b.state])
		}
		if admitted = b.state == open || b.state == seeking; b.state == seeking {
			b.set(probing, nil)
		}
		epoch = b.epoch
		b.mu.Unlock()
		if admitted || d.Owned() {
			return epoch, admitted
		}
		select {
		case <-time.After(minProbe):
		case <-msg.Context().Done():
			return epoch, false
		}
	}
}

// observe reports whether the failure is the outage's, and so costs no retry.
func (b *Brake) observe(d *delivery.Delivery, epoch int, err error) (spared bool) {
	if b.config.Failures == Never {
		return false
	}
	succeeded := err == nil && !d.Resolved()
	counts := err != nil && !d.Returning() && b.counts(err)
	var identity string
	if counts {
		identity = d.Identity()
	}

	defer b.lock()()
	isProbe := b.state == probing && b.epoch == epoch
	switch {
	case isProbe && succeeded:
		b.set(open, nil)
	case isProbe && !counts:
		b.set(seeking, nil) // a duplicate, say, which shows nothing
	case isProbe:
		// The same message twice running is all that is left. It may be the fault itself,
		// so it goes on with its schedule.
		spared, b.lastProbe = identity != b.lastProbe, identity
		b.trip(min(2*b.wait, b.config.MaxProbe), err)
	case b.state != open:
		spared = counts
	case succeeded:
		clear(b.failing)
	case counts:
		// A message with no ID looks new on each retry.
		if d.Record.Retries == 0 || d.Received().UUID != "" {
			b.failing[identity] = true
		}
		if spared = len(b.failing) >= b.config.Failures; spared {
			b.trip(b.config.Probe, err)
		}
	}
	return spared
}

func (b *Brake) counts(err error) bool {
	return !retry.IsSnooze(err) && !retry.IsPermanent(err) && (b.config.When == nil || b.config.When(err))
}

func (b *Brake) trip(wait time.Duration, cause error) {
	b.wait = wait
	b.set(tripped, cause)
	epoch := b.epoch
	time.AfterFunc(wait, func() {
		defer b.lock()()
		if b.epoch == epoch {
			b.set(seeking, nil)
		}
	})
}

func (b *Brake) set(next state, cause error) {
	if wasOpen := b.state == open; wasOpen != (next == open) {
		outcome := delivery.Outcome{Kind: delivery.Resumed, Handler: b.handler, Queue: b.queue, Err: cause, Started: time.Now()}
		if wasOpen {
			outcome.Kind = delivery.Paused
		}
		b.unreported = append(b.unreported, outcome)
		b.lastProbe = ""
		clear(b.failing)
	}
	b.state = next
	b.epoch++
	for _, subscription := range b.steered {
		subscription.SetFlow(flows[next])
	}
}

// lock returns an unlock that then reports any change, so that the hook may call Pause or Resume.
func (b *Brake) lock() (unlock func()) {
	b.mu.Lock()
	return func() {
		if b.reporting {
			b.mu.Unlock()
			return
		}
		b.reporting = true
		for ; len(b.unreported) > 0; b.mu.Lock() {
			outcome := b.unreported[0]
			b.unreported = b.unreported[1:]
			b.mu.Unlock()
			if b.onOutcome != nil {
				b.onOutcome(outcome)
			}
		}
		b.reporting = false
		b.mu.Unlock()
	}
}
