package scheduler

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// Subscription is what the deliveries of one handler from one queue share.
// A transport fills in the fields and does not change them afterwards.
type Subscription struct {
	Topic string
	Queue string
	// Namespace tells apart queues of one name that share a dedup store, as in two vhosts.
	Namespace string
	// OnOutcome, if set, hears of every outcome.
	OnOutcome func(delivery.Outcome)
	// OnTiers, if set, hears of the delays that the handler's policy lists.
	OnTiers func([]time.Duration)
	// PolicyOf, if set, stands in for the handler's middlewares until a message has reached
	// them. It returns nil for a handler that has none.
	PolicyOf func(handler string) message.HandlerMiddleware
	// Orders is nil unless some handler that the subscription may serve is ordered.
	Orders *Orders
	// Logger is slog.Default() if nil.
	Logger *slog.Logger

	scheduler   *scheduler // nil unless its deliveries are held
	names       atomic.Pointer[routerNames]
	steps       atomic.Value // []*step, outermost first
	wholePolicy atomic.Pointer[message.HandlerMiddleware]
	outage      atomic.Pointer[outage]
	outageEnded atomic.Pointer[time.Time]
	orderOutage atomic.Pointer[outage]
	limitOutage atomic.Pointer[outage]
	limit       atomic.Pointer[Limit]
	inPlace     atomic.Bool
	paused      atomic.Bool
	// acksAreFinal is set while no middleware of ours is known to follow an ack.
	acksAreFinal atomic.Bool

	mu     sync.Mutex
	nacked earlierCalls // by a subscriber that settles by itself
	// watched has its deliveries that await a verdict, each with a channel that closes once nacked has that.
	watched map[*Delivery]chan struct{}
}

type routerNames struct{ handler, subscriber string }

// belongsTo takes the first handler that asks for the subscription's own.
func (s *Subscription) belongsTo(routerCtx context.Context) bool {
	handler := message.HandlerNameFromCtx(routerCtx)
	if s.names.Load() == nil && s.names.CompareAndSwap(nil, &routerNames{handler, message.SubscriberNameFromCtx(routerCtx)}) {
		s.handlerNamed()
	}
	return s.Handler() == handler
}

// Handler returns the handler's name, which is unknown until its first delivery.
func (s *Subscription) Handler() string { return s.routerNames().handler }

func (s *Subscription) routerNames() routerNames {
	if names := s.names.Load(); names != nil {
		return *names
	}
	return routerNames{}
}

// Scope is the queue's name among all that may share a store.
func (s *Subscription) Scope() string {
	if s.Namespace == "" {
		return s.Queue
	}
	return s.Namespace + "\x00" + s.Queue
}

// Log returns the logger, with the queue and the handler named.
func (s *Subscription) Log() *slog.Logger {
	return cmp.Or(s.Logger, slog.Default()).With("queue", s.Queue, "handler", s.Handler())
}

// Report passes an outcome to the hook, with the queue and the handler named.
func (s *Subscription) Report(outcome delivery.Outcome) {
	if s.OnOutcome != nil {
		outcome.Handler, outcome.Queue = s.Handler(), s.Queue
		s.OnOutcome(outcome)
	}
}

func (s *Subscription) boundSteps() []*step {
	steps, _ := s.steps.Load().([]*step)
	return steps
}

// bind notes a middleware at the first delivery that reaches it.
func (s *Subscription) bind(st *step) {
	if slices.Contains(s.boundSteps(), st) {
		return
	}
	s.mu.Lock()
	steps := s.boundSteps()
	isNew := !slices.Contains(steps, st)
	if isNew {
		s.steps.Store(append(slices.Clip(steps), st))
	}
	s.mu.Unlock()
	if isNew && st.bind != nil {
		st.bind(s)
	}
}

// SetPolicy names all the handler's middlewares at once, as a pond can.
func (s *Subscription) SetPolicy(policy message.HandlerMiddleware) { s.wholePolicy.Store(&policy) }

// policy returns nil if the handler has no middleware of ours.
func (s *Subscription) policy() message.HandlerMiddleware {
	switch whole, steps := s.wholePolicy.Load(), s.boundSteps(); {
	case whole != nil:
		return *whole
	case len(steps) > 0:
		return func(handler message.HandlerFunc) message.HandlerFunc {
			for _, st := range slices.Backward(steps) {
				handler = st.around(handler)
			}
			return handler
		}
	case s.PolicyOf != nil && s.Handler() != "":
		return s.PolicyOf(s.Handler())
	}
	return nil
}
