package dedup

import (
	"context"
	"fmt"
	"maps"
	"time"
)

// Cancel refuses when the store is full, since evicting a cancellation would undo it.
func (s *memoryStore) Cancel(_ context.Context, key string, until time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.cancelled[key]; !known && len(s.cancelled) >= s.capacity {
		now := time.Now()
		maps.DeleteFunc(s.cancelled, func(_ string, until time.Time) bool { return !now.Before(until) })
		if len(s.cancelled) >= s.capacity {
			return fmt.Errorf("the memory store is full with %d cancellations; give it a larger capacity, or use Redis or Postgres", s.capacity)
		}
	}
	if until.After(s.cancelled[key]) {
		s.cancelled[key] = until
	}
	return nil
}

func (s *memoryStore) Cancelled(_ context.Context, keys []string) (map[string]time.Time, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	cancelled := map[string]time.Time{}
	for _, key := range keys {
		if until := s.cancelled[key]; time.Now().Before(until) {
			cancelled[key] = until
		}
	}
	return cancelled, nil
}

// InProcess tells a pond that no other process sees this store's cancellations.
func (*memoryStore) InProcess() {}
