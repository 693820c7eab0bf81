package scheduler

import "time"

// Flow is how much a subscription may start.
type Flow int

// A brake moves a subscription between these.
const (
	FlowFull Flow = iota
	FlowOne       // one call at a time, as a probe
	FlowWait      // nothing until the next probe
	FlowNone      // nothing until further notice
)

// SetFlow is the brake's. It reports false, and does nothing, if the subscription has ended or its subscriber is not ours.
func (s *Subscription) SetFlow(flow Flow) bool {
	sc := s.scheduler
	if sc == nil || sc.stopping() {
		return false
	}
	sc.update(func() {
		sc.brakeFlow = flow
		sc.applyFlow()
	})
	return true
}

// SetPaused holds the subscription whatever its brake says, as an operator does for every
// instance. A transport may call it before it subscribes, but not while it does.
func (s *Subscription) SetPaused(paused bool) {
	if s.paused.Store(paused); s.scheduler != nil {
		s.scheduler.update(s.scheduler.applyFlow)
	}
}

// applyFlow needs s.mu.
func (s *scheduler) applyFlow() {
	flow := s.brakeFlow
	if s.limiter != nil && s.limiter.released {
		flow = max(flow, FlowWait)
	}
	if s.sub.paused.Load() {
		flow = FlowNone
	}
	if s.flow != flow {
		s.flow, s.flowSince = flow, time.Now()
		wake(s.wakeWindow)
	}
}
