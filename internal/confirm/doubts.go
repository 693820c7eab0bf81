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
// explain it, costs its connection, and each destination that it owed an answer is doubted:
// it gets one message at a time until it has answered one.
const silentAfter = 10 * time.Second

var errSilent = errors.New("the broker stopped confirming")

type destination struct{ exchange, routingKey string }

func (m *Message) destination() destination { return destination{m.Exchange, m.RoutingKey} }

type doubts struct {
	turns sync.Map // destination → *semaphore.Weighted
}

func (d *doubts) add(to destination) { d.turns.LoadOrStore(to, semaphore.NewWeighted(1)) }

// resolve uses send for the first flight to each doubted destination, and returns once none is doubted.
func (d *doubts) resolve(ctx context.Context, flights []*flight, send func(*flight) error) error {
	for i, f := range flights {
		to := f.destination()
		if i > 0 && to == flights[i-1].destination() {
			continue
		}
		if err := d.probe(ctx, to, func() error { return send(f) }); err != nil {
			return err
		}
	}
	return nil
}

func (d *doubts) probe(ctx context.Context, to destination, send func() error) error {
	value, doubted := d.turns.Load(to)
	if !doubted {
		return nil
	}
	turn := value.(*semaphore.Weighted)
	if err := turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer turn.Release(1)
	if _, doubted = d.turns.Load(to); !doubted {
		return nil
	}
	err := send()
	if err == nil {
		d.turns.Delete(to)
	}
	return err
}

// watch runs for as long as the shared channel does.
func (s *Sender) watch(c *channel) {
	ticks := time.NewTicker(silentAfter / 10)
	defer ticks.Stop()
	for quiet := time.Duration(0); quiet < silentAfter; quiet += silentAfter / 10 {
		select {
		case <-ticks.C:
		case <-c.ended:
			return
		}
		if c.heard.Swap(false) || s.link.Alarmed() || len(s.owed(c)) == 0 {
			quiet = 0
		}
	}
	for _, to := range s.owed(c) {
		s.doubts.add(to)
	}
	s.link.Drop(c.conn, errSilent)
}

// owed leaves out what is doubted already, whose silence is no news.
func (s *Sender) owed(c *channel) []destination {
	c.mu.Lock()
	defer c.mu.Unlock()
	var owed []destination
	for a := range c.pending {
		if _, doubted := s.doubts.turns.Load(a.destination()); !doubted {
			owed = append(owed, a.destination())
		}
	}
	return owed
}
