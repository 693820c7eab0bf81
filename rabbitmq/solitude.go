package rabbitmq

import (
	"context"
	"math"
	"sync"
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
	// The holder of trial owns these.
	nextTrial, nextClearing time.Time
}

func newSolitude() *solitude {
	return &solitude{floor: semaphore.NewWeighted(everyone), trial: semaphore.NewWeighted(1)}
}

func (s *solitude) join(ctx context.Context) bool {
	return s.floor.TryAcquire(1) || s.floor.Acquire(ctx, 1) == nil
}

func (s *solitude) part() { s.floor.Release(1) }

func (s *solitude) beginTrial(ctx context.Context) (end func(), err error) {
	if err := s.trial.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	_ = sleep(ctx, time.Until(s.nextTrial))
	return func() { s.trial.Release(1) }, nil
}

// clearFloor needs a trial to have begun. The other handlers then get twice the time that
// they lost before the next one, so that many suspects cannot starve them.
func (s *solitude) clearFloor(ctx context.Context) (reopen func()) {
	began := time.Now()
	if began.Before(s.nextClearing) {
		return func() {}
	}
	ctx, cancel := context.WithTimeout(ctx, solitudeLimit)
	defer cancel()
	if s.floor.Acquire(ctx, everyone) != nil {
		s.nextClearing = time.Now().Add(crowdedFor)
		return func() {}
	}
	release := sync.OnceFunc(func() { s.floor.Release(everyone) })
	limit := time.AfterFunc(solitudeLimit, release)
	return func() {
		limit.Stop()
		release()
		s.nextTrial = time.Now().Add(2 * min(time.Since(began), 2*solitudeLimit))
	}
}
