package behaviour

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

// distantStore is a memory store a millisecond away, which knows the leases that it has granted.
type distantStore struct {
	dedup.BatchStore
	down    atomic.Bool
	refused atomic.Value // one key

	mu     sync.Mutex
	leases map[string]time.Time
}

func newDistantStore() *distantStore {
	return &distantStore{BatchStore: dedup.NewMemoryStore(0).(dedup.BatchStore), leases: map[string]time.Time{}}
}

func (s *distantStore) ClaimAll(ctx context.Context, keys []string, owner string, lease time.Duration) ([]dedup.State, error) {
	time.Sleep(ms)
	for _, key := range keys {
		if s.refused.CompareAndSwap("the next", key); s.down.Load() || s.refused.Load() == key {
			return nil, errBoom
		}
	}
	states, err := s.BatchStore.ClaimAll(ctx, keys, owner, lease)
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, key := range keys {
		if states[i] == dedup.Claimed {
			s.leases[key] = time.Now().Add(lease)
		}
	}
	return states, err
}

func (s *distantStore) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	states, err := s.ClaimAll(ctx, []string{key}, owner, lease)
	if err != nil {
		return "", err
	}
	return states[0], nil
}

func (s *distantStore) CommitAll(ctx context.Context, keys []string, window time.Duration) error {
	s.end(keys...)
	return s.BatchStore.CommitAll(ctx, keys, window)
}

func (s *distantStore) ReleaseAll(ctx context.Context, keys []string, owner string) error {
	s.end(keys...)
	return s.BatchStore.ReleaseAll(ctx, keys, owner)
}

func (s *distantStore) Release(ctx context.Context, key, owner string) error {
	return s.ReleaseAll(ctx, []string{key}, owner)
}

func (s *distantStore) end(keys ...string) {
	time.Sleep(ms)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range keys {
		delete(s.leases, key)
	}
}

// claimedFor counts the claims, leaving out renewals, that would outlive a crash by more than d.
func (s *distantStore) claimedFor(d time.Duration) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	leases := maps.Clone(s.leases)
	maps.DeleteFunc(leases, func(_ string, until time.Time) bool { return time.Until(until) <= d })
	return len(leases)
}

func (s *distantStore) policy() millpond.Policy {
	policy := steps(10 * ms)
	policy.Dedup.Store = s
	return policy
}

func TestThereIsNoRoundTripBetweenTwoCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total, work = 1000, 100 * time.Microsecond
		s := newService(t, inMemory, newDistantStore().policy(), prefetch(256))
		s.declare("in")
		s.send(numbered(total)...)
		var starts list[time.Time]
		s.handle(millpond.SubscriberConfig{}, func(msg *message.Message) error {
			starts.add(time.Now())
			if time.Sleep(work); len(starts.all())%10 == 0 && retry.Count(msg.Context()) == 0 {
				return errBoom
			}
			return nil
		})
		s.await(delivery.Handled, total)
		calls := starts.all()[5:total]
		assert.Equal(t, time.Duration(len(calls)-1)*work, calls[len(calls)-1].Sub(calls[0]))
	})
}

func TestOnlyWhatIsAboutToStartIsClaimed(t *testing.T) {
	for work, ahead := range map[time.Duration]bool{ms: true, 200 * ms: false} {
		t.Run(fmt.Sprint("calls of ", work), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store := newDistantStore()
				s := newService(t, inMemory, store.policy(), prefetch(256))
				s.declare("in")
				s.send(numbered(1000)...)
				var claimed, whole atomic.Int32
				router := s.handle(millpond.SubscriberConfig{}, func(msg *message.Message) error {
					if time.Sleep(work); msg.UUID == "20" {
						claimed.Store(int32(store.claimedFor(0)))
						whole.Store(int32(store.claimedFor(time.Second)))
					}
					return nil
				})
				s.await(delivery.Handled, 21)
				assert.Equal(t, ahead, claimed.Load() > 1, "%d were claimed", claimed.Load())
				assert.Less(t, claimed.Load(), int32(60))
				assert.LessOrEqual(t, whole.Load(), int32(1), "a crash delays only the running call by more than a second")

				require.NoError(t, router.Close())
				assert.Zero(t, store.claimedFor(0), "a clean stop releases the rest")
			})
		})
	}
}

func TestCopiesOfOneMessageNeverOverlap(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		const distinct = 300
		s := newService(t, open, withDedup())
		var calls sync.Map
		handle := func(msg *message.Message) error {
			_, repeated := calls.LoadOrStore(msg.UUID, true)
			assert.False(t, repeated, msg.UUID)
			if msg.UUID == "200" { // claimed ahead, it outlasts its first lease while its copies come back
				time.Sleep(2500 * ms)
			}
			return msg.Context().Err()
		}
		for range 2 {
			s.handle(millpond.SubscriberConfig{Concurrency: 4}, handle)
		}
		var ids []string
		for _, id := range numbered(distinct) {
			ids = append(ids, id, id, id)
		}
		s.send(ids...)
		s.await(delivery.Duplicate, 2*distinct)
		assert.Len(t, s.await(delivery.Handled, distinct), distinct)
	})
}

func TestAKeyThatAnOuterMiddlewareChangesIsTheOneThatCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newDistantStore()
		policy := store.policy()
		policy.Dedup.Key = dedup.ByMessageID
		s := newService(t, inMemory, policy, prefetch(50))
		byLastDigit := around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			msg.UUID = "ends in " + msg.UUID[len(msg.UUID)-1:]
			return next(msg)
		})
		s.handle(millpond.SubscriberConfig{}, func(*message.Message) error { return nil }, byLastDigit...)
		s.send(numbered(100)...)
		s.await(delivery.Duplicate, 90)
		assert.Len(t, s.outcomes.all(), 100)
		assert.Zero(t, store.claimedFor(0))
	})
}

func TestAStoreOutageMovesNoMessage(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		const total = 60
		store := newDistantStore()
		s := newService(t, open, store.policy(), prefetch(10))
		var r recorder
		s.handle(millpond.SubscriberConfig{}, r.handle)
		s.send(numbered(total)...)
		for range 2 {
			r.awaitMore(s, total)
			store.down.Store(true)
			s.awaitStates(health.Paused)
			assert.ErrorIs(t, s.Health().Subscriptions[0].Err, dedup.ErrUnavailable)
			store.down.Store(false)
			s.awaitStates(health.Consuming)
		}
		r.assertInOrder(s, total)
	})
}

func TestAKeyThatTheStoreRefusesHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newDistantStore()
		store.refused.Store("the next")
		s := newService(t, inMemory, store.policy(), prefetch(10))
		s.handle(millpond.SubscriberConfig{}, func(*message.Message) error { return nil })
		s.send(numbered(20)...)
		s.await(delivery.Handled, 19)
		assert.Equal(t, "0", s.await(delivery.PutOff, 1)[0].Message.UUID)
	})
}

func TestAMessageThatAnOuterMiddlewareKeepsPastTheDrainIsReleased(t *testing.T) {
	t.Parallel()
	for _, when := range []string{"before", "after"} {
		t.Run(when, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, open transport) {
				s, holding, release := newService(t, open, withDedup()), make(chan struct{}), make(chan struct{})
				defer close(release)
				hold := func(now string) {
					if now == when {
						close(holding)
						<-release
					}
				}
				router, subscriber := s.router(around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
					hold("before")
					defer hold("after")
					return next(msg)
				})...), s.subscriber(millpond.SubscriberConfig{DrainTimeout: 10 * ms})
				router.AddConsumerHandler("handler", "in", subscriber, func(*message.Message) error { return nil })
				s.run(router)
				s.send("job")
				<-holding
				require.NoError(t, subscriber.Close())

				s.handle(millpond.SubscriberConfig{}, func(*message.Message) error { return nil })
				s.await(delivery.Handled, 1)
				assert.Empty(t, s.of(delivery.PutOff))
			})
		})
	}
}

type blippingStore struct {
	dedup.BatchStore
	down atomic.Bool
}

func (s *blippingStore) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	if s.down.Load() {
		return false, errBoom
	}
	return s.BatchStore.Renew(ctx, key, owner, lease)
}

func TestAShortStoreBlipCancelsNoCall(t *testing.T) {
	for name, quickOnes := range map[string]int{"alone": 0, "after quick ones": 50} {
		t.Run(name, func(t *testing.T) {
			instantly(t, func(t *testing.T) {
				store := &blippingStore{BatchStore: dedup.NewMemoryStore(0).(dedup.BatchStore)}
				s := newService(t, inMemory, millpond.Policy{Dedup: dedup.Config{Store: store}}, prefetch(100))
				s.declare("in")
				s.send(append(numbered(quickOnes), "payment")...)
				var calls atomic.Int32
				s.handle(millpond.SubscriberConfig{}, func(msg *message.Message) error {
					if msg.UUID != "payment" || calls.Add(1) > 1 {
						return nil
					}
					time.AfterFunc(100*ms, func() { store.down.Store(true) })
					time.AfterFunc(5*time.Second, func() { store.down.Store(false) })
					select {
					case <-time.After(6 * time.Second):
						return nil
					case <-msg.Context().Done():
						return msg.Context().Err()
					}
				})
				s.await(delivery.Handled, quickOnes+1)
				assert.EqualValues(t, 1, calls.Load(), "the lease is 30s")
			})
		})
	}
}
