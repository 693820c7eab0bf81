package ordermodel

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/order"
)

var errStoreDown = errors.New("the store is down")

// orderStore is an instance's way to the world's store. A call can fail, hang, or take effect and then fail.
type orderStore struct{ *instance }

func (s orderStore) call(ctx context.Context, name string, do func(order.Store)) error {
	s.step("calling " + name)
	time.Sleep(s.latency())
	unlock := s.lock()
	down := s.dead || time.Now().Before(s.storeDownUntil)
	hangs := down && s.storeHangs && !s.dead
	if !down {
		do(s.orders)
	}
	unlock()
	s.step("awaiting " + name)
	if hangs {
		return scheduler.Sleep(ctx, time.Hour)
	}
	time.Sleep(s.latency())
	defer s.lock()()
	if down || s.losesAnswer || s.fails(0.005) || ctx.Err() != nil {
		s.losesAnswer, s.storeFailed = false, true
		return errStoreDown
	}
	return nil
}

func (s orderStore) Owner(ctx context.Context, queue string) (owner string, err error) {
	err = s.call(ctx, "Owner", func(store order.Store) { owner, _ = store.Owner(ctx, queue) })
	return answer(owner, err)
}

func (s orderStore) Lease(ctx context.Context, queue, owner string, ttl time.Duration) (previous string, held bool, err error) {
	if err := s.call(ctx, "Lease", func(store order.Store) {
		if previous, held, _ = store.Lease(ctx, queue, owner, ttl); held && (previous != owner || ttl == 0) {
			s.logf("has the lease for %s", ttl)
		}
	}); err != nil {
		return "", false, err
	}
	return previous, held, nil
}

func (s orderStore) Load(ctx context.Context, queue string) (records map[string][]byte, err error) {
	err = s.call(ctx, "Load", func(store order.Store) { records, _ = store.Load(ctx, queue) })
	return answer(records, err)
}

func (s orderStore) Save(ctx context.Context, queue, owner string, records map[string][]byte) (saved bool, err error) {
	err = s.call(ctx, "Save", func(store order.Store) {
		saved, _ = store.Save(ctx, queue, owner, records)
		for name, record := range records {
			s.logf("saves (%t) %s %.40s", saved, name, record)
		}
	})
	return answer(saved, err)
}

func answer[T any](value T, err error) (none T, _ error) {
	if err != nil {
		return none, err
	}
	return value, nil
}

// backUp returns what puts the order store back as it is now, but for its lease having ended.
// Both need the lock.
func (w *world) backUp() (restore func()) {
	ctx := context.Background()
	owner, _ := w.orders.Owner(ctx, queueName)
	records, _ := w.orders.Load(ctx, queueName)
	return func() {
		w.orders = order.NewMemoryStore()
		_, _, _ = w.orders.Lease(ctx, queueName, owner, 0)
		_, _ = w.orders.Save(ctx, queueName, owner, maps.Clone(records))
	}
}

// dedupStore is an instance's way to the world's dedup store, which a dead one cannot commit to.
type dedupStore struct {
	dedup.BatchStore
	in *instance
}

func (s dedupStore) ifAlive(do func() error) error {
	s.in.step("calling dedup")
	unlock := s.in.lock()
	delay := s.in.latency() + s.in.dedupDelay
	unlock()
	time.Sleep(delay)
	defer s.in.lock()()
	if s.in.dead {
		return errStoreDown
	}
	return do()
}

func (s dedupStore) Claim(ctx context.Context, key, owner string, lease time.Duration) (state dedup.State, err error) {
	err = s.ifAlive(func() (err error) { state, err = s.BatchStore.Claim(ctx, key, owner, lease); return err })
	return state, err
}

func (s dedupStore) CommitAll(ctx context.Context, keys []string, window time.Duration) error {
	return s.ifAlive(func() error { return s.BatchStore.CommitAll(ctx, keys, window) })
}

func (s dedupStore) Release(ctx context.Context, key, owner string) error {
	return s.ifAlive(func() error { return s.BatchStore.Release(ctx, key, owner) })
}
