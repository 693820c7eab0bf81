// Package health describes whether a pond's subscriptions are working, and serves that to probes.
package health

import (
	"errors"
	"fmt"
	"time"
)

// State is what a subscription is doing.
type State string

// A subscription is in one of these.
const (
	Consuming    State = "consuming"
	StandingBy   State = "standing_by"  // another instance has the queue to itself
	Paused       State = "paused"       // by hand, by the brake, while a store is down, or for the reason in Err
	Reconnecting State = "reconnecting" // it has no channel to the broker
	Stuck        State = "stuck"        // a call has long outlived its channel or its timeout
)

// ErrHung is the reason for [Stuck] when the call has outlived Policy.Timeout or the broker's
// consumer timeout. One that has only outlived its connection may be a healthy long job.
var ErrHung = errors.New("a call has outlived its timeout")

// Subscription is one handler's reading of one queue.
type Subscription struct {
	// Handler is empty until the first delivery, which is when the router names it.
	Handler      string
	Topic, Queue string
	State        State
	Since        time.Time
	// Err is the reason for the state, if there is one.
	Err error
	// BlockedKeys is how many keys of an ordered queue have messages that wait, and BlockedSince
	// is when the oldest was blocked. Only the instance that owns the queue knows.
	BlockedKeys  int
	BlockedSince time.Time
}

// Report is a pond's health at one moment.
type Report struct {
	// Connected reports that the pond is open and has a connection to each of its brokers.
	Connected bool
	// Subscriptions are those of the pond's own subscribers.
	Subscriptions []Subscription
}

// Ready returns nil if the pond is connected, and no subscription is reconnecting or hung.
// One that is paused or standing by is doing what it should.
func (r Report) Ready() error {
	var disconnected error
	if !r.Connected {
		disconnected = errors.New("not connected to the broker")
	}
	return errors.Join(disconnected, r.faults(func(s Subscription) bool { return s.State == Reconnecting }), r.Live())
}

// Live returns nil unless a subscription is stuck with [ErrHung], which only a restart mends.
func (r Report) Live() error {
	return r.faults(func(s Subscription) bool { return errors.Is(s.Err, ErrHung) })
}

func (r Report) faults(isFaulty func(Subscription) bool) error {
	var errs []error
	for _, s := range r.Subscriptions {
		if isFaulty(s) {
			errs = append(errs, fmt.Errorf("handler %q on queue %q is %s since %s", s.Handler, s.Queue, s.State, s.Since.UTC().Format(time.RFC3339)))
		}
	}
	return errors.Join(errs...)
}
