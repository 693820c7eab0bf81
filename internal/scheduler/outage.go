package scheduler

import (
	"sync/atomic"
	"time"

	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	minOutagePause = 10 * time.Millisecond
	maxOutagePause = 2 * time.Second
)

// outage is a time in which a middleware's store gives no answer, so no call can start.
type outage struct {
	cause error
	since time.Time
}

// StoreDown begins an outage, unless one has begun.
func (s *Subscription) StoreDown(cause error) { s.beginOutage(&s.outage, cause) }

// AwaitStore postpones a call that its store has failed. One that began in the last outage begins no new one.
func (d *Delivery) AwaitStore(cause error) error {
	if ended := d.Subscription.outageEnded.Load(); ended == nil || !d.started.Before(*ended) {
		d.Subscription.StoreDown(cause)
	}
	return d.Postpone(cause)
}

// StoreUp ends any outage.
func (s *Subscription) StoreUp() {
	if s.outage.Load() != nil {
		s.outageEnded.Store(new(time.Now()))
		s.endOutage(&s.outage)
	}
}

func (s *Subscription) beginOutage(current *atomic.Pointer[outage], cause error) {
	if now := time.Now(); current.CompareAndSwap(nil, &outage{cause, now}) {
		s.outageChanged(delivery.Outcome{Kind: delivery.Paused, Err: cause, Started: now})
	}
}

func (s *Subscription) endOutage(current *atomic.Pointer[outage]) {
	if current.Load() != nil && current.Swap(nil) != nil {
		s.outageChanged(delivery.Outcome{Kind: delivery.Resumed, Started: time.Now()})
	}
}

func (s *Subscription) outageChanged(outcome delivery.Outcome) {
	if s.scheduler != nil {
		s.scheduler.update(func() {})
	}
	s.Report(outcome)
}

// pauseBeforeNextTry grows with the length of the outage.
func (s *Subscription) pauseBeforeNextTry() time.Duration {
	if o := s.outage.Load(); o != nil {
		return min(max(time.Since(o.since), minOutagePause), maxOutagePause)
	}
	return minOutagePause
}
