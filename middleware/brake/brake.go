// Package brake stops a handler from fetching while something that it needs is down, so
// that a backlog keeps its retries.
//
// It belongs inside the retry middleware. While it is engaged a failure is put off and
// spends no retry, and every other failure passes through. Alone, it only pauses.
package brake

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

var errPaused = errors.New("the handler is paused")

type state int

const (
	released state = iota
	paused         // by hand, until Resume
	tripped        // waiting for the next probe
	seeking        // the next message is the probe
	probing        // the probe is running
)

var flows = [...]scheduler.Flow{
	released: scheduler.FlowFull, paused: scheduler.FlowNone, tripped: scheduler.FlowWait,
	seeking: scheduler.FlowOne, probing: scheduler.FlowOne,
}

// Brake is one handler's brake.
type Brake struct {
	config     Config
	onOutcome  func(delivery.Outcome)
	middleware message.HandlerMiddleware
	ordinary   *admittedCall

	mu             sync.Mutex
	state          state
	epoch          int                       // changes with the state, so that a stale timer or probe can tell
	steered        []*scheduler.Subscription // several if routers share a handler's name
	handler, queue string
	failing        map[string]bool
	failingGroups  map[string]bool // those of which a message is in failing
	lastProbe      string
	wait           time.Duration
	unreported     []delivery.Outcome
	reporting      bool // one reporter at a time keeps them in order
}

// New returns a released brake for one handler, or what is wrong with config.
// onOutcome, which may be nil, hears when it is engaged and released.
func New(config Config, onOutcome func(delivery.Outcome)) (*Brake, error) {
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}
	b := &Brake{config: config, onOutcome: onOutcome, failing: map[string]bool{}, failingGroups: map[string]bool{}}
	b.middleware, b.ordinary = scheduler.Middleware(b.handle, b.bind), &admittedCall{brake: b}
	return b, nil
}

// Pause stops fetching until [Brake.Resume]. Running handlers finish.
func (b *Brake) Pause() {
	defer b.lock()()
	b.set(paused, nil)
}

// Resume releases the brake, however it was engaged.
func (b *Brake) Resume() {
	defer b.lock()()
	b.set(released, nil)
}

// Middleware is the brake's message.HandlerMiddleware.
func (b *Brake) Middleware(next message.HandlerFunc) message.HandlerFunc { return b.middleware(next) }

func (b *Brake) bind(sub *scheduler.Subscription) {
	defer b.lock()()
	b.handler, b.queue = sub.Handler(), sub.Queue
	if sub.SetFlow(flows[b.state]) {
		b.steered = append(b.steered, sub)
	}
}

func (b *Brake) handle(d *scheduler.Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	b.mu.Lock()
	found, call := b.state, b.ordinary
	if found == seeking {
		b.set(probing, nil)
		call = &admittedCall{b, b.epoch}
	}
	b.mu.Unlock()
	if found != released && found != seeking {
		return nil, d.Postpone(errPaused)
	}
	return d.Try(next, msg, call)
}

// admittedCall is a probe if it has the brake's present epoch.
type admittedCall struct {
	brake *Brake
	epoch int
}

// Decide implements scheduler.Decider.
func (c *admittedCall) Decide(d *scheduler.Delivery, err error) error {
	if c.brake.observe(d, c.epoch, err) {
		return d.PutOff(err)
	}
	return err
}

// observe reports whether the failure is the outage's, and so costs no retry.
func (b *Brake) observe(d *scheduler.Delivery, epoch int, err error) (spared bool) {
	if b.config.Failures == Never {
		return false
	}
	succeeded := err == nil && !d.Resolved()
	counts := err != nil && !d.Returning() && !d.BesideSuccess && b.counts(err)
	var identity string
	if counts {
		identity = d.InputIdentity()
	}

	defer b.lock()()
	isProbe := b.state == probing && b.epoch == epoch
	switch {
	case isProbe && succeeded:
		b.set(released, nil)
	case isProbe && !counts:
		b.set(seeking, nil) // a duplicate, say, which shows nothing
	case isProbe:
		// The same message twice running is all that is left. It may be the fault itself,
		// so it goes on with its schedule.
		spared, b.lastProbe = identity != b.lastProbe, identity
		b.trip(min(2*b.wait, b.config.MaxProbe), err)
	case b.state != released:
		spared = counts
	case succeeded:
		b.forgetFailures()
	case counts:
		// A message with no ID looks new on each retry.
		if !b.failing[identity] && !b.failingGroups[d.FailureGroup] && (d.Record.Retries == 0 || d.Received().UUID != "") {
			b.failing[identity], b.failingGroups[d.FailureGroup] = true, d.FailureGroup != ""
		}
		if spared = len(b.failing) >= b.config.Failures; spared {
			b.trip(b.config.Probe, err)
		}
	}
	return spared
}

func (b *Brake) forgetFailures() {
	clear(b.failing)
	clear(b.failingGroups)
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
	if wasReleased := b.state == released; wasReleased != (next == released) {
		outcome := delivery.Outcome{Kind: delivery.Resumed, Handler: b.handler, Queue: b.queue, Err: cause, Started: time.Now()}
		if wasReleased {
			outcome.Kind = delivery.Paused
		}
		b.unreported = append(b.unreported, outcome)
		b.lastProbe = ""
		b.forgetFailures()
	}
	b.state = next
	b.epoch++
	b.steered = slices.DeleteFunc(b.steered, func(sub *scheduler.Subscription) bool { return !sub.SetFlow(flows[next]) })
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
