package limit

import (
	"context"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// Store hands out the times at which calls may start. Package redislimit has one.
type Store interface {
	// Reserve answers each request, in order and in one round trip. It returns once ctx ends.
	Reserve(ctx context.Context, requests []Request) ([]Grant, error)
}

// Request asks for up to Count starts that fall within Horizon from now. A key gains a start in
// each Interval, and saves up to Burst. Keys are short ASCII strings.
type Request struct {
	Key               string
	Count, Burst      int
	Interval, Horizon time.Duration
}

// Grant is Count starts, an Interval apart from First on. First counts from now, and is
// negative where starts have been saved up. With a Count of zero, it is when the next start is.
type Grant struct {
	Count int
	First time.Duration
}

// localStore is one process's own.
type localStore struct {
	mu       sync.Mutex
	limiters map[string]*rate.Limiter
	sweepAt  int
}

func newLocalStore() *localStore { return &localStore{limiters: map[string]*rate.Limiter{}} }

func (s *localStore) Reserve(_ context.Context, requests []Request) ([]Grant, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, grants := time.Now(), make([]Grant, len(requests))
	if len(s.limiters) > s.sweepAt {
		maps.DeleteFunc(s.limiters, func(_ string, l *rate.Limiter) bool { return l.TokensAt(now) >= float64(l.Burst()) })
		s.sweepAt = 2*len(s.limiters) + 64
	}
	for i, r := range requests {
		l := s.limiters[r.Key]
		if l == nil {
			l = rate.NewLimiter(rate.Every(r.Interval), r.Burst)
			s.limiters[r.Key] = l
		}
		g := &grants[i]
		g.First = time.Duration((1 - l.TokensAt(now)) * float64(r.Interval))
		for ; g.Count < r.Count && g.First+time.Duration(g.Count)*r.Interval <= r.Horizon; g.Count++ {
			l.ReserveN(now, 1)
		}
	}
	return grants, nil
}
