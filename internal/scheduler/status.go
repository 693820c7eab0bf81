package scheduler

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/millpond-go/millpond/health"
)

var errStuck = errors.New("a call has outlived its channel")

type status struct {
	state   health.State
	since   time.Time
	linkErr error // why there is no session
	stuck   map[*held]error
}

// refreshStatus needs s.mu.
func (s *scheduler) refreshStatus() {
	if state, _ := s.currentState(); state != s.status.state {
		s.status.state, s.status.since = state, time.Now()
	}
}

func (s *scheduler) currentState() (health.State, error) {
	outage, orderOutage := s.sub.outage.Load(), s.sub.orderOutage.Load()
	limitOutage := s.sub.limitOutage.Load()
	switch {
	case len(s.status.stuck) > 0:
		if slices.Contains(slices.Collect(maps.Values(s.status.stuck)), health.ErrHung) {
			return health.Stuck, health.ErrHung
		}
		return health.Stuck, errStuck
	case orderOutage != nil:
		return health.Paused, orderOutage.cause
	case s.session == nil && errors.Is(s.status.linkErr, ErrStandby), s.session != nil && s.session.standby && (s.session.mayConsume || s.flow == FlowFull):
		return health.StandingBy, nil
	case s.session == nil && s.status.linkErr != nil:
		return health.Reconnecting, s.status.linkErr
	case outage != nil:
		return health.Paused, outage.cause
	case limitOutage != nil:
		return health.Paused, limitOutage.cause
	case s.flow != FlowFull:
		return health.Paused, nil
	case s.risksDeliveryLimit():
		return health.Paused, errNearLimit
	case s.session == nil:
		return health.Reconnecting, nil
	}
	return health.Consuming, nil
}

func (s *scheduler) health() health.Subscription {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refreshStatus()
	state, err := s.currentState()
	report := health.Subscription{Handler: s.sub.Handler(), Topic: s.sub.Topic, Queue: s.sub.Queue, State: state, Since: s.status.since, Err: err}
	if s.lease != nil && s.lease.sequencer != nil {
		report.BlockedKeys, report.BlockedSince = len(s.lease.sequencer.blocked), s.lease.sequencer.oldestBlocked()
	}
	return report
}

// watchForStuck gives a call that should be over the time that a stop would give it, or twice
// the longest success if that is more. It needs s.mu.
func (s *scheduler) watchForStuck(h *held, event string, timedOut bool) {
	waitLimit := max(s.DrainTimeout, 2*s.pace.longestCall)
	time.AfterFunc(waitLimit, func() {
		stuck := false
		s.update(func() {
			if h.inSlot && s.session == nil && s.status.linkErr != nil && !s.stopping() {
				s.watchForStuck(h, event, timedOut) // it may be waiting for the broker too
			} else if stuck = h.inSlot && (timedOut || s.status.stuck[h] == nil); stuck {
				if s.status.stuck[h] = errStuck; timedOut {
					s.status.stuck[h] = health.ErrHung
				}
			}
		})
		if stuck {
			s.sub.Log().Error("a call of the handler is stuck, and keeps its slot", "message", fmt.Sprintf("%.200s", h.Received().UUID),
				"reason", fmt.Sprintf("it is still running %s after %s", waitLimit.Round(time.Millisecond), event))
		}
	})
}

// TimedOut notes that the call has been cancelled for taking too long.
func (d *Delivery) TimedOut() {
	if h, ok := d.settler.(*held); ok {
		s := h.session.scheduler
		s.update(func() { s.watchForStuck(h, "its timeout", true) })
	}
}
