package scheduler

import (
	"context"
	"errors"
	"slices"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/health"
)

// SubscribeTimeout bounds the declaring that a new subscription waits for.
const SubscribeTimeout = 30 * time.Second

// ErrClosed is the error of a subscriber that has been closed.
var ErrClosed = errors.New("closed")

// Subscriber starts subscriptions with the same settings, and closes them together.
type Subscriber struct {
	group    *Group
	settings Settings
	// closing is made with the first subscription and let go with the last, since the group
	// would otherwise keep every subscriber that is never closed.
	closing context.Context
	close   context.CancelFunc
	closed  bool
	running []*scheduler
}

// NewSubscriber returns a subscriber that needs no closing once its subscriptions have ended.
func (g *Group) NewSubscriber(settings Settings) *Subscriber {
	return &Subscriber{group: g, settings: settings}
}

// Subscribe returns once sub is consuming or standing by. It drains when ctx ends, as in
// [Subscriber.Close], and then calls ended, which it also does if it fails.
func (sb *Subscriber) Subscribe(ctx context.Context, sub *Subscription, open Open, ended func()) (<-chan *message.Message, error) {
	s := &scheduler{
		Settings: sb.settings, sub: sub, group: sb.group, open: open, out: make(chan *message.Message),
		wakeWindow: make(chan struct{}, 1), wakePreparer: make(chan struct{}, 1), started: map[*held]struct{}{},
		serial: sb.settings.Concurrency == 1, status: status{stuck: map[*held]error{}}, id: uuid.New().String(), leaseEnded: make(chan struct{}),
	}
	close(s.leaseEnded)
	if sub.Orders != nil && sub.Orders.Uniform && s.Unordered != nil && s.Consumer != Permanent {
		ended()
		return nil, s.Unordered
	}
	sub.scheduler = s
	s.applyFlow()
	if !sb.add(ctx, s) {
		ended()
		return nil, ErrClosed
	}
	// Not cut short by ctx: a router that is stopped while it starts should end without an error.
	startup, cancel := context.WithTimeout(s.closing, SubscribeTimeout)
	defer cancel()
	session, err := s.openSession(startup)
	if err != nil && !errors.Is(err, ErrStandby) {
		sb.finish(s, ended)
		return nil, err
	}
	go s.prepareLoop()
	go func() {
		s.run(session, err)
		sb.finish(s, ended)
	}()
	return s.out, nil
}

// The group's lock guards a subscriber's fields.
func (sb *Subscriber) add(ctx context.Context, s *scheduler) bool {
	g := sb.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if sb.closed || g.Draining() {
		return false
	}
	if len(sb.running) == 0 {
		sb.closing, sb.close = context.WithCancel(g.draining)
	}
	s.lifetime = newLifetime(ctx, sb.closing, s.DrainTimeout)
	sb.running, g.schedulers[s] = append(sb.running, s), struct{}{}
	return true
}

// finish closes the output channel last of all. The router then closes the handler's
// publisher, which any handler that is still draining may share.
func (sb *Subscriber) finish(s *scheduler, ended func()) {
	close(s.drained)
	g := sb.group
	for _, sibling := range g.all() {
		if s.stopping() && sibling.stopping() {
			<-sibling.drained
		}
	}
	s.sub.StoreUp() // an outage ends with its subscription
	s.release()
	s.awaitLease()
	s.noteStore(nil)
	s.sub.endOutage(&s.sub.limitOutage)
	ended()

	g.mu.Lock()
	delete(g.schedulers, s)
	if sb.running = slices.DeleteFunc(sb.running, func(other *scheduler) bool { return other == s }); len(sb.running) == 0 {
		sb.close()
	}
	g.mu.Unlock()
	s.offering.Lock()
	defer s.offering.Unlock()
	close(s.out)
	close(s.closed)
}

func (sb *Subscriber) all() []*scheduler {
	sb.group.mu.Lock()
	defer sb.group.mu.Unlock()
	return slices.Clone(sb.running)
}

// Health returns the state of each of the subscriber's subscriptions.
func (sb *Subscriber) Health() []health.Subscription { return healthOf(sb.all()) }

// Closed reports whether the subscriber or its group has been closed.
func (sb *Subscriber) Closed() bool {
	sb.group.mu.Lock()
	defer sb.group.mu.Unlock()
	return sb.closed || sb.group.Draining()
}

// Close stops fetching and waits for running calls, for up to DrainTimeout and a moment more.
func (sb *Subscriber) Close() {
	sb.group.mu.Lock()
	if sb.closed = true; sb.close != nil {
		sb.close()
	}
	sb.group.mu.Unlock()
	for _, s := range sb.all() {
		<-s.closed
	}
}
