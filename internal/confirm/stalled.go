package confirm

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// A quorum queue with no leader never confirms, and once 32 messages wait for it the broker
// stops reading their whole connection. So a channel that falls silent, with no alarm to
// explain it, costs its connection, and each destination that it owed an answer counts as stalled:
// it gets one message at a time until it has answered one.
const stalledAfter = 10 * time.Second

var errStalled = errors.New("the broker stopped confirming")

type destination struct{ exchange, routingKey string }

func (m *Message) destination() destination { return destination{m.Exchange, m.RoutingKey} }

type stalledRoutes struct {
	turns sync.Map // destination → *semaphore.Weighted
}

func (r *stalledRoutes) add(to destination) { r.turns.LoadOrStore(to, semaphore.NewWeighted(1)) }

// resolve uses send for the first request to each stalled destination, and returns once none is stalled.
func (r *stalledRoutes) resolve(ctx context.Context, requests []*request, send func(*request) error) error {
	for i, req := range requests {
		to := req.destination()
		if i > 0 && to == requests[i-1].destination() {
			continue
		}
		if err := r.probe(ctx, to, func() error { return send(req) }); err != nil {
			return err
		}
	}
	return nil
}

func (r *stalledRoutes) probe(ctx context.Context, to destination, send func() error) error {
	value, stalled := r.turns.Load(to)
	if !stalled {
		return nil
	}
	turn := value.(*semaphore.Weighted)
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	if _, stalled = r.turns.Load(to); !stalled {
		return nil
	}
	err := send()
	if err == nil {
		r.turns.Delete(to)
	}
	return err
}

// watch runs for as long as the shared channel does.
func (s *Sender) watch(c *channel) {
	ticks := time.NewTicker(stalledAfter / 10)
	defer ticks.Stop()
	for quiet := time.Duration(0); quiet < stalledAfter; quiet += stalledAfter / 10 {
		select {
		case <-ticks.C:
		case <-c.ended:
			return
		}
		if c.confirmed.Swap(false) || s.link.Alarmed() || len(s.unconfirmed(c)) == 0 {
			quiet = 0
		}
	}
	for _, to := range s.unconfirmed(c) {
		s.stalled.add(to)
	}
	s.link.Drop(c.conn, errStalled)
}

// unconfirmed leaves out what is stalled already, whose silence is no news.
func (s *Sender) unconfirmed(c *channel) []destination {
	c.mu.Lock()
	defer c.mu.Unlock()
	var unconfirmed []destination
	for a := range c.pending {
		if _, stalled := s.stalled.turns.Load(a.destination()); !stalled {
			unconfirmed = append(unconfirmed, a.destination())
		}
	}
	return unconfirmed
}
