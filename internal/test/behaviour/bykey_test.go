package behaviour

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
)

// In these tests a message "a.2" has the key "a".
func keyOf(id string) string {
	key, _, _ := strings.Cut(id, ".")
	return key
}

func ordered(delays ...time.Duration) millpond.Policy {
	policy := steps(delays...)
	policy.Brake.Failures = brake.Never
	policy.Order = order.Config{Store: order.NewMemoryStore(), Key: order.ByFunc(func(msg *message.Message) string { return keyOf(msg.UUID) })}
	return policy
}

// keyed returns n messages of each key, taking the keys in turn.
func keyed(n int, keys ...string) (ids []string) {
	for i := range n {
		for _, key := range keys {
			ids = append(ids, fmt.Sprint(key, ".", i))
		}
	}
	return ids
}

// journal is a handler that notes its successes, and fails the test if two calls of a key overlap.
type journal struct {
	t       *testing.T
	fail    func(*message.Message) error
	running sync.Map
	handled list[string]
}

func (j *journal) handle(msg *message.Message) error {
	other, overlaps := j.running.LoadOrStore(keyOf(msg.UUID), msg.UUID)
	assert.False(j.t, overlaps, "%s runs beside %v", msg.UUID, other)
	defer j.running.Delete(keyOf(msg.UUID))
	if j.fail != nil {
		if err := j.fail(msg); err != nil {
			return err
		}
	}
	j.handled.add(msg.UUID)
	return nil
}

func (j *journal) of(key string) []string {
	return slices.DeleteFunc(j.handled.all(), func(id string) bool { return keyOf(id) != key })
}

func failing(id string, broken *atomic.Bool, err error) func(*message.Message) error {
	broken.Store(true)
	return func(msg *message.Message) error {
		if msg.UUID == id && broken.Load() {
			return err
		}
		return nil
	}
}

func TestAKeyKeepsItsOrderThroughRetriesAndSnoozesAndHoldsUpNoOther(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		policy := ordered(time.Second, 300*ms)
		policy.Dedup.Store = dedup.NewMemoryStore(1000)
		s := newService(t, open, policy)
		var snoozed atomic.Bool
		j := &journal{t: t, fail: func(msg *message.Message) error {
			if msg.UUID == "a.1" && retry.Count(msg.Context()) < 2 {
				return errBoom
			} else if msg.UUID == "a.20" && !snoozed.Swap(true) {
				return retry.Snooze(400 * ms)
			}
			return nil
		}}
		s.handle(millpond.SubscriberConfig{Concurrency: 8}, j.handle)
		s.send(keyed(40, "a", "b")...)

		s.await(delivery.Handled, 80)
		assert.Equal(t, keyed(40, "a"), j.of("a"))
		assert.Equal(t, keyed(40, "b"), j.of("b"))
		all := j.handled.all()
		assert.Less(t, slices.Index(all, "b.39"), slices.Index(all, "a.1"), "b did not wait for a")
		assert.NotEmpty(t, s.of(delivery.Blocked))
		assert.Empty(t, s.of(delivery.OrderLost))
		s.until(func() bool { return s.Health().Subscriptions[0].BlockedKeys == 0 })
	}, "classic", "quorum")
}

func TestAStandbyTakesOverWithTheBlockedKeys(t *testing.T) {
	for name, named := range map[string]bool{"by default": false, "by name": true} {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, open transport) {
				policy := ordered(slices.Repeat([]time.Duration{400 * ms}, 100)...)
				s := newServiceWith(t, open, func(config *millpond.Config) {
					if config.Default = policy; named {
						config.Default, config.Handlers = millpond.Policy{}, map[string]millpond.Policy{"handler": policy}
					}
				})
				var broken atomic.Bool
				j := &journal{t: t, fail: failing("a.3", &broken, errBoom)}
				first := s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
				s.awaitStates(health.Consuming)
				s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
				ids := keyed(300, "a", "b", "c")
				s.send(ids[:450]...)
				s.await(delivery.Retried, 1)
				s.awaitStates(health.Consuming, health.StandingBy)

				require.NoError(t, first.Close())
				s.send(ids[450:]...)
				s.until(func() bool { return len(j.of("c")) >= 300 })
				assert.Equal(t, 1, s.Health().Subscriptions[0].BlockedKeys)
				broken.Store(false)
				s.until(func() bool { return len(j.handled.all()) >= len(ids) })
				for _, key := range []string{"a", "b", "c"} {
					assert.Equal(t, keyed(300, key), j.of(key))
				}
			})
		})
	}
}

func TestOrderHoldsThroughOwnersWithDifferentWindows(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s := newService(t, open, ordered())
		var passes atomic.Int32
		j := &journal{t: t}
		started := make(chan struct{}, 1)
		j.fail = func(msg *message.Message) error {
			if passes.Add(-1) < 0 {
				started <- struct{}{}
				<-msg.Context().Done()
			}
			return msg.Context().Err()
		}
		s.declare("in")
		s.send(keyed(60, "a")...)
		for _, prefetch := range []int{40, 2} {
			passes.Store(3)
			router := s.handle(millpond.SubscriberConfig{Prefetch: prefetch, DrainTimeout: 10 * ms}, j.handle)
			<-started
			require.NoError(t, router.Close())
		}
		passes.Store(100)
		s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
		s.await(delivery.Handled, 60)
		assert.Equal(t, keyed(60, "a"), j.of("a"))
	}, "classic", "quorum")
}

func TestAnUnorderedHandlerBesideAnOrderedOneIsSharedAmongInstances(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s := newServiceWith(t, open, func(config *millpond.Config) { config.Handlers = map[string]millpond.Policy{"other": ordered()} })
		s.handle(millpond.SubscriberConfig{}, succeed)
		s.handle(millpond.SubscriberConfig{}, succeed)
		s.send("a.1")
		s.await(delivery.Handled, 1)
		s.awaitStates(health.Consuming, health.Consuming)
	})
}

func TestWhileTheStoreIsDownANewInstanceWaitsOnlyForAQueueThatHasBeenOrdered(t *testing.T) {
	t.Parallel()
	policy, store := ordered(), &failingStore{Store: order.NewMemoryStore()}
	policy.Order.Store = store
	s := newServiceWith(t, onRabbitMQ("quorum"), func(config *millpond.Config) { config.Handlers = map[string]millpond.Policy{"handler": policy} })
	first := s.handle(millpond.SubscriberConfig{}, succeed)
	s.send("a.0")
	s.await(delivery.Handled, 1)
	require.NoError(t, first.Close())

	store.down.Store(true)
	router := s.router()
	router.AddConsumerHandler("handler", "in", s.subscriber(millpond.SubscriberConfig{}), succeed)
	router.AddConsumerHandler("unordered", "other", s.subscriber(millpond.SubscriberConfig{}), succeed)
	s.run(router)
	s.awaitStates(health.Paused, health.Consuming)
	store.down.Store(false)
	s.send("a.1")
	s.await(delivery.Handled, 2)
}

func TestASkippedHandlerBesideAnOrderedOneNeedNotWaitForItsFirstCall(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newServiceWith(t, inMemory, func(config *millpond.Config) {
			config.Handlers = map[string]millpond.Policy{"other": ordered(), "handler": {Skip: true}}
		})
		var calls atomic.Int32
		for range 2 {
			s.handle(millpond.SubscriberConfig{Concurrency: 4}, func(*message.Message) error {
				calls.Add(1)
				time.Sleep(5 * time.Second)
				return nil
			})
		}
		s.send(numbered(8)...)
		time.Sleep(2 * time.Second)
		assert.Greater(t, int(calls.Load()), 5, "both instances run several at once")
	})
}

func TestWhatFollowsTheParkingOfAKeysFirstMessage(t *testing.T) {
	rest := []string{"a.0", "a.2", "a.3", "a.4"}
	for name, c := range map[string]struct {
		whenParked   order.WhenParked
		action       poison.Action
		before, then []string
	}{
		"by default the rest are parked, and a replay restores the order": {before: rest[:1], then: keyed(5, "a")},
		"with Continue the rest go on":                                    {whenParked: order.Continue, before: rest, then: append(slices.Clone(rest), "a.1")},
		"a discarded message gives up its place":                          {action: poison.Discard, before: rest, then: rest},
	} {
		t.Run(name, func(t *testing.T) {
			instantly(t, func(t *testing.T) {
				policy := ordered(time.Minute)
				policy.Order.WhenParked, policy.Poison.Action = c.whenParked, c.action
				s := newService(t, inMemory, policy)
				var broken atomic.Bool
				j := &journal{t: t, fail: failing("a.1", &broken, errBoom)}
				s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
				s.send(keyed(4, "a")...)
				time.Sleep(time.Hour)
				s.send("a.4")
				time.Sleep(time.Hour)
				assert.Equal(t, c.before, j.of("a"))

				pond := s.pond.(*millpondtest.Pond)
				for _, parked := range pond.Parked("in") {
					assert.Contains(t, parked.Reason, "boom")
					assert.Equal(t, parked.Message.UUID != "a.1", strings.Contains(parked.Reason, "parked behind"))
				}
				broken.Store(false)
				pond.Replay("in")
				time.Sleep(time.Hour)
				assert.Equal(t, c.then, j.of("a"))
				assert.Empty(t, pond.Parked("in"))
				assert.Empty(t, s.of(delivery.OrderLost))
			})
		})
	}
}

func TestAKeyThatWaitsAnHourCostsFewCopiesOfEachMessageForEachRetry(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, ordered(time.Hour, time.Hour))
		j := &journal{t: t, fail: func(msg *message.Message) error {
			if msg.UUID == "a.0" && retry.Count(msg.Context()) < 2 {
				return errBoom
			}
			return nil
		}}
		s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
		s.send(keyed(3000, "a")...)
		time.Sleep(2*time.Hour + 5*time.Second)
		assert.Equal(t, keyed(3000, "a"), j.of("a"))
		assert.LessOrEqual(t, len(s.of(delivery.Blocked)), 2*2999)
	})
}

func TestManyKeysWithBacklogsDrainInOrderThroughAHandOverAndAFailureHalfway(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		const each = 60
		keys := strings.Split("a b c d e f g h i j k l", " ")
		s := newService(t, open, ordered(slices.Repeat([]time.Duration{time.Second}, 100)...))
		var mended atomic.Bool
		j := &journal{t: t, fail: func(msg *message.Message) error {
			if !mended.Load() || msg.UUID == "c.30" && retry.Count(msg.Context()) == 0 {
				return errBoom
			}
			return nil
		}}
		first := s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
		s.send(keyed(each, keys...)...)
		s.await(delivery.Blocked, (each-1)*len(keys))
		s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
		require.NoError(t, first.Close())
		mended.Store(true)
		for _, key := range keys {
			s.until(func() bool { return len(j.of(key)) >= each })
			assert.Equal(t, keyed(each, key), j.of(key))
		}
		assert.Empty(t, s.of(delivery.OrderLost))
	})
}

func TestASlowKeyWithABacklogHoldsUpNoOther(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, ordered())
		j := &journal{t: t, fail: func(*message.Message) error { time.Sleep(time.Second); return nil }}
		s.handle(millpond.SubscriberConfig{Concurrency: 4}, j.handle)
		s.send(append(keyed(1500, "a"), "b.0")...)
		time.Sleep(15 * time.Second)
		assert.Len(t, j.of("b"), 1)
		time.Sleep(1600 * time.Second)
		assert.Equal(t, keyed(1500, "a"), j.of("a"))
	})
}

// failingStore is an order store that can be taken down.
type failingStore struct {
	order.Store
	down atomic.Bool
}

func (s *failingStore) within(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	if s.down.Load() {
		cancel()
	}
	context.AfterFunc(ctx, cancel)
	return ctx
}

func (s *failingStore) Owner(ctx context.Context, queue string) (string, error) {
	return s.Store.Owner(s.within(ctx), queue)
}

func (s *failingStore) Lease(ctx context.Context, queue, owner string, ttl time.Duration) (string, bool, error) {
	return s.Store.Lease(s.within(ctx), queue, owner, ttl)
}

func (s *failingStore) Save(ctx context.Context, queue, owner string, records map[string][]byte) (bool, error) {
	return s.Store.Save(s.within(ctx), queue, owner, records)
}

func TestWhileTheOrderStoreIsDownTheSubscriptionWaits(t *testing.T) {
	instantly(t, func(t *testing.T) {
		policy, store := ordered(time.Second), &failingStore{Store: order.NewMemoryStore()}
		policy.Order.Store = store
		s := newService(t, inMemory, policy)
		j := &journal{t: t, fail: func(msg *message.Message) error {
			if msg.UUID == "a.1" && retry.Count(msg.Context()) == 0 {
				store.down.Store(true)
				return errBoom
			}
			return nil
		}}
		s.handle(millpond.SubscriberConfig{}, j.handle)
		s.send(keyed(4, "a")...)
		time.Sleep(time.Minute)
		s.send("b.0")
		time.Sleep(time.Minute)
		assert.Equal(t, []string{"a.0"}, j.handled.all())
		s.awaitStates(health.Paused)

		store.down.Store(false)
		s.await(delivery.Handled, 5)
		assert.Equal(t, keyed(4, "a"), j.of("a"))
		assert.Len(t, s.of(delivery.Paused), 1)
		assert.Len(t, s.of(delivery.Resumed), 1)
	})
}

func TestTurningOrderOffStrandsNothingAndAKeyGoesOnWithoutAVanishedMessage(t *testing.T) {
	instantly(t, func(t *testing.T) {
		policy := ordered(time.Minute)
		s := newServiceWith(t, inMemory, func(config *millpond.Config) { config.Handlers = map[string]millpond.Policy{"handler": policy} })
		var broken atomic.Bool
		j := &journal{t: t, fail: failing("a.0", &broken, errBoom)}
		first := s.handle(millpond.SubscriberConfig{}, j.handle)
		s.send(keyed(3, "a")...)
		s.await(delivery.Blocked, 2)
		require.NoError(t, first.Close())

		broken.Store(false)
		unordered := s.router()
		unordered.AddConsumerHandler("unordered", "in", s.subscriber(millpond.SubscriberConfig{}), j.handle)
		s.run(unordered)
		time.Sleep(2 * time.Minute)
		assert.ElementsMatch(t, keyed(3, "a"), j.of("a"))
		require.NoError(t, unordered.Close())

		s.handle(millpond.SubscriberConfig{}, j.handle)
		s.send("a.3", "a.4")
		time.Sleep(9 * time.Minute)
		assert.Len(t, j.of("a"), 3, "the store still expects the first three")
		time.Sleep(2 * time.Minute)
		assert.Equal(t, []string{"a.3", "a.4"}, j.of("a")[3:])
		assert.ErrorContains(t, s.await(delivery.OrderLost, 1)[0].Err, `key "a"`)
	})
}

func TestASetUpThatCannotKeepOrderIsRefused(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		config := newConfig()
		config.Default.Order.Key = order.ByCorrelationID
		_, err := open(t, config)
		require.ErrorContains(t, err, "Order.Store is nil")

		s := newService(t, open, ordered(), func(config *amqp.Config) { config.Queue.Arguments["x-max-priority"] = int32(5) })
		_, err = s.subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), "in")
		require.ErrorContains(t, err, "priority queue")
		if pond, real := s.pond.(*millpond.Pond); real {
			_, err = pond.Adapt(amqp.Config{})
			require.ErrorContains(t, err, "stock subscriber")
		}
	}, "classic")
}

func TestRetriesInPlaceBlockTheQueueAndThenPark(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		policy := steps(50*ms, 100*ms)
		policy.Retry.Wait = retry.InPlace
		s := newService(t, open, policy)
		var calls list[string]
		s.handle(millpond.SubscriberConfig{Prefetch: 10}, func(msg *message.Message) error {
			count := retry.Count(msg.Context())
			if calls.add(fmt.Sprint(msg.UUID, count)); msg.UUID == "bad" || msg.UUID == "flaky" && count == 0 {
				return errBoom
			}
			return nil
		})
		s.send("flaky", "bad", "good")
		s.await(delivery.Handled, 2)
		assert.Equal(t, []string{"flaky0", "flaky1", "bad0", "bad1", "bad2", "good0"}, calls.all())
		assert.Len(t, s.of(delivery.Retried), 3)
		assert.Equal(t, 2, s.await(delivery.Parked, 1)[0].Retry)
	})
}
