package dedup

import (
	"container/list"
	"context"
	"maps"
	"sync"
	"time"
)

const (
	defaultCapacity = 100_000
	minSweep        = 1024
)

// NewMemoryStore returns a store for one process, which forgets everything on a restart.
// It keeps the last capacity committed keys, 100,000 if that is not positive, and never
// evicts a live claim. It has room for as many cancellations.
// It runs no goroutine, and works under testing/synctest.
func NewMemoryStore(capacity int) Store {
	if capacity <= 0 {
		capacity = defaultCapacity
	}
	return &memoryStore{capacity: capacity, claims: map[string]memoryClaim{}, commits: map[string]*list.Element{}, cancelled: map[string]time.Time{}}
}

// memoryStore is a [BatchStore] that never fails, and a [CancelStore].
type memoryStore struct {
	capacity int

	mu      sync.Mutex
	claims  map[string]memoryClaim
	sweepAt int // the number of claims at which the expired ones are dropped
	commits map[string]*list.Element
	order   list.List // of commit, oldest first

	cancelled map[string]time.Time
}

type memoryClaim struct {
	owner   string
	expires time.Time
}

type commit struct {
	key     string
	expires time.Time
}

func (s *memoryStore) Claim(_ context.Context, key, owner string, lease time.Duration) (State, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if e := s.commits[key]; e != nil && now.Before(e.Value.(commit).expires) {
		return Committed, nil
	}
	if c := s.claims[key]; c.owner != owner && now.Before(c.expires) {
		return InFlight, nil
	}
	if len(s.claims) >= s.sweepAt {
		maps.DeleteFunc(s.claims, func(_ string, c memoryClaim) bool { return !now.Before(c.expires) })
		s.sweepAt = max(minSweep, 2*len(s.claims))
	}
	s.claims[key] = memoryClaim{owner, now.Add(lease)}
	return Claimed, nil
}

func (s *memoryStore) Renew(_ context.Context, key, owner string, lease time.Duration) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	if c := s.claims[key]; c.owner != owner || !now.Before(c.expires) {
		return false, nil
	}
	s.claims[key] = memoryClaim{owner, now.Add(lease)}
	return true, nil
}

func (s *memoryStore) Commit(_ context.Context, key string, window time.Duration) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	delete(s.claims, key)
	if e := s.commits[key]; e != nil {
		s.order.Remove(e)
	}
	s.commits[key] = s.order.PushBack(commit{key, now.Add(window)})
	for e := s.order.Front(); e != nil; e = s.order.Front() {
		oldest := e.Value.(commit)
		if s.order.Len() <= s.capacity && now.Before(oldest.expires) {
			break
		}
		s.order.Remove(e)
		delete(s.commits, oldest.key)
	}
	return nil
}

func (s *memoryStore) Release(_ context.Context, key, owner string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.claims[key].owner == owner {
		delete(s.claims, key)
	}
	return nil
}

func (s *memoryStore) ClaimAll(ctx context.Context, keys []string, owner string, lease time.Duration) ([]State, error) {
	states := make([]State, len(keys))
	for i, key := range keys {
		states[i], _ = s.Claim(ctx, key, owner, lease)
	}
	return states, nil
}

func (s *memoryStore) CommitAll(ctx context.Context, keys []string, window time.Duration) error {
	for _, key := range keys {
		_ = s.Commit(ctx, key, window)
	}
	return nil
}

func (s *memoryStore) ReleaseAll(ctx context.Context, keys []string, owner string) error {
	for _, key := range keys {
		_ = s.Release(ctx, key, owner)
	}
	return nil
}
