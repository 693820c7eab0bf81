package delivery

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// Subscription is what the deliveries of one handler from one queue share.
// A transport fills in the fields and does not change them afterwards.
type Subscription struct {
	Topic string
	Queue string
	// Namespace tells apart queues of one name that share a dedup store, as in two vhosts.
	Namespace string
	// OnOutcome, if set, hears of every outcome.
	OnOutcome func(Outcome)
	// OnTiers, if set, hears once of the delays that the handler's policy lists.
	OnTiers func([]time.Duration)
	// Logger hears of copies that cannot be stored. Nil means slog.Default().
	Logger *slog.Logger

	handler   atomic.Pointer[string]
	tiersOnce sync.Once
	ackHabit  atomic.Int32

	mu          sync.Mutex
	flow        Flow
	flowChanged chan struct{}
}

// Flow is how much a subscription should fetch.
type Flow int

// A brake moves a subscription between these.
const (
	FlowFull Flow = iota
	FlowOne
	FlowNone
)

// SetFlow asks the transport to fetch more or less.
func (s *Subscription) SetFlow(flow Flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.flow != flow && s.flowChanged != nil {
		close(s.flowChanged)
		s.flowChanged = nil
	}
	s.flow = flow
}

// Flow returns the flow asked for, and a channel that closes when it changes.
func (s *Subscription) Flow() (Flow, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.flowChanged == nil {
		s.flowChanged = make(chan struct{})
	}
	return s.flow, s.flowChanged
}

// ExpectTiers lets the transport prepare for these delays before the first failure.
func (s *Subscription) ExpectTiers(delays []time.Duration) {
	if s.OnTiers != nil {
		s.tiersOnce.Do(func() { s.OnTiers(delays) })
	}
}

// belongsTo takes the first handler that asks for the subscription's own.
func (s *Subscription) belongsTo(handler string) bool {
	if s.handler.Load() == nil {
		s.handler.CompareAndSwap(nil, new(handler))
	}
	return s.Handler() == handler
}

// Handler returns the handler's name, which is unknown until its first delivery.
func (s *Subscription) Handler() string {
	if name := s.handler.Load(); name != nil {
		return *name
	}
	return ""
}

// Log returns the logger, with the queue and the handler named.
func (s *Subscription) Log() *slog.Logger {
	logger := s.Logger
	if logger == nil {
		logger = slog.Default()
	}
	return logger.With("queue", s.Queue, "handler", s.Handler())
}
