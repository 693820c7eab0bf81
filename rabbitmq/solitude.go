package rabbitmq

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	everyone = math.MaxInt32
	// A suspect waits this long for running handlers, and holds new ones back this long.
	// Past that it has company, since one slow handler must not stop all the others.
	solitudeLimit = 5 * time.Second
	// After a wait in vain, suspects run in company for this long.
	crowdedFor = time.Minute
)

// solitude lets one suspect at a time run with no other handler of the client beside it.
type solitude struct {
	floor, trial *semaphore.Weighted
	nextTrial    atomic.Pointer[time.Time]
	nextClearing time.Time // the holder of trial owns it
}

func newSolitude() *solitude {
	return &solitude{floor: semaphore.NewWeighted(everyone), trial: semaphore.NewWeighted(1)}
}

func (s *solitude) join(ctx context.Context) bool {
	return s.floor.TryAcquire(1) || s.floor.Acquire(ctx, 1) == nil
}

func (s *solitude) part() { s.floor.Release(1) }

// rest gives the other handlers twice the time that the last trial cost them, so that many
// suspects cannot starve them.
func (s *solitude) rest(ctx context.Context) error {
	if next := s.nextTrial.Load(); next != nil {
		return sleep(ctx, time.Until(*next))
	}
	return nil
}

// beginTrial clears the floor if it can. The trial ends by itself after solitudeLimit.
func (s *solitude) beginTrial(ctx context.Context) (end func(), err error) {
	if err := s.trial.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	began := time.Now()
	cleared := began.After(s.nextClearing) && s.clearFloor(ctx)
	release := sync.OnceFunc(func() {
		if cleared {
			s.floor.Release(everyone)
			s.nextTrial.Store(new(time.Now().Add(2 * time.Since(began))))
		}
		s.trial.Release(1)
	})
	limit := time.AfterFunc(solitudeLimit, release)
	return func() {
		limit.Stop()
		release()
	}, nil
}

func (s *solitude) clearFloor(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, solitudeLimit)
	defer cancel()
	if s.floor.Acquire(ctx, everyone) != nil {
		s.nextClearing = time.Now().Add(crowdedFor)
		return false
	}
	return true
}
