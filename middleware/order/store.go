package order

import (
	"bytes"
	"context"
	"maps"
	"sync"
	"time"
)

// Store keeps, for each queue, its owner and a small record for each blocked key. A queue's name
// may hold any bytes. Owners and the names of records are short UTF-8 texts with no NUL, and never empty.
//
// Each method is atomic, safe to repeat, and returns once its context ends.
// Check an implementation with ordertest.Run.
type Store interface {
	// Owner returns who last had the queue's lease, even if that has ended, or "" if nobody has.
	Owner(ctx context.Context, queue string) (string, error)
	// Lease gives owner the lease for ttl from now, unless another owner's is running.
	// A ttl of zero ends it. Either way it returns what Owner would have before the call.
	Lease(ctx context.Context, queue, owner string, ttl time.Duration) (previous string, held bool, err error)
	// Load returns the queue's records by name. Nothing writes to them meanwhile.
	Load(ctx context.Context, queue string) (map[string][]byte, error)
	// Save writes records, and deletes those that are nil. It reports false, and changes
	// nothing, if Owner would return anyone else. With no owner at all, it writes.
	Save(ctx context.Context, queue, owner string, records map[string][]byte) (bool, error)
}

// MemoryStore is a [Store] for tests. A restart forgets it, and order with it.
type MemoryStore struct {
	mu     sync.Mutex
	queues map[string]*memoryQueue
}

type memoryQueue struct {
	owner   string
	until   time.Time
	records map[string][]byte
}

// NewMemoryStore returns an empty store.
func NewMemoryStore() *MemoryStore { return &MemoryStore{queues: map[string]*memoryQueue{}} }

func (s *MemoryStore) with(ctx context.Context, queue string, use func(*memoryQueue)) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queues[queue] == nil {
		s.queues[queue] = &memoryQueue{records: map[string][]byte{}}
	}
	use(s.queues[queue])
	return nil
}

// Owner implements [Store].
func (s *MemoryStore) Owner(ctx context.Context, queue string) (owner string, err error) {
	err = s.with(ctx, queue, func(q *memoryQueue) { owner = q.owner })
	return owner, err
}

// Lease implements [Store].
func (s *MemoryStore) Lease(ctx context.Context, queue, owner string, ttl time.Duration) (previous string, held bool, err error) {
	err = s.with(ctx, queue, func(q *memoryQueue) {
		if previous, held = q.owner, q.owner == owner || !time.Now().Before(q.until); held {
			q.owner, q.until = owner, time.Now().Add(ttl)
		}
	})
	return previous, held, err
}

// Load implements [Store].
func (s *MemoryStore) Load(ctx context.Context, queue string) (records map[string][]byte, err error) {
	err = s.with(ctx, queue, func(q *memoryQueue) { records = maps.Clone(q.records) })
	return records, err
}

// Save implements [Store].
func (s *MemoryStore) Save(ctx context.Context, queue, owner string, records map[string][]byte) (saved bool, err error) {
	err = s.with(ctx, queue, func(q *memoryQueue) {
		if saved = q.owner == owner || q.owner == ""; !saved {
			return
		}
		for key, record := range records {
			if q.records[key] = bytes.Clone(record); record == nil {
				delete(q.records, key)
			}
		}
	})
	return saved, err
}
