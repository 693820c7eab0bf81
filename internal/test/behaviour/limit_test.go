package behaviour

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/retry"
)

var byTenant = limit.ByFunc(func(msg *message.Message) string { return keyOf(msg.UUID) })

// starts is a handler that notes when it is called.
type starts struct{ list[time.Time] }

func (s *starts) handle(*message.Message) error {
	s.add(time.Now())
	return nil
}

// mostWithin is the most calls in any period.
func (s *starts) mostWithin(period time.Duration) (most int) {
	times := s.all()
	slices.SortFunc(times, time.Time.Compare)
	for i, from := range times {
		n, _ := slices.BinarySearchFunc(times[i:], from.Add(period), time.Time.Compare)
		most = max(most, n)
	}
	return most
}

func TestInstancesThatShareARateKeepItAndHoardNothing(t *testing.T) {
	for _, concurrency := range []int{1, 64} {
		test := func(t *testing.T) {
			s := newServiceWith(t, inMemory, func(config *millpond.Config) {
				config.Handlers = map[string]millpond.Policy{"handler": {Limit: limit.Config{Rate: limit.Per(50, time.Second), Burst: 10}}}
			})
			s.declare("in")
			s.send(numbered(2000)...)
			var all starts
			var each [3]atomic.Int32
			for i := range each {
				s.handle(millpond.SubscriberConfig{Concurrency: concurrency}, func(msg *message.Message) error {
					each[i].Add(1)
					return all.handle(msg)
				})
			}
			time.Sleep(10 * time.Second)
			assert.InDelta(t, 505, len(all.all()), 6)
			assert.LessOrEqual(t, all.mostWithin(time.Second), 60)
			for i := range each {
				assert.Greater(t, each[i].Load(), int32(100), "instances take turns")
			}
			assert.Len(t, s.outcomes.all(), len(all.all()), "nothing but successes")

			var unlimited starts
			router := s.router()
			router.AddConsumerHandler("rest", "in", s.subscriber(millpond.SubscriberConfig{Concurrency: 8}), unlimited.handle)
			s.run(router)
			time.Sleep(100 * ms)
			assert.Less(t, 2000-len(all.all())-len(unlimited.all()), 3*20, "an instance holds little more than a burst")
		}
		t.Run(fmt.Sprint("concurrency ", concurrency), func(t *testing.T) { instantly(t, test) })
	}
}

func TestATenantOverItsRateDelaysNoOther(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s := newService(t, open, millpond.Policy{Limit: limit.Config{Rate: limit.Per(20, time.Second), Key: byTenant}})
		s.declare("in")
		s.send(append(keyed(60, "hog"), "small.0")...)
		var hog starts
		j := &journal{t: t, fail: func(msg *message.Message) error {
			if keyOf(msg.UUID) == "hog" {
				return hog.handle(msg)
			}
			return nil
		}}
		s.handle(millpond.SubscriberConfig{}, j.handle)
		for _, outcome := range s.await(delivery.Handled, 61) {
			assert.Zero(t, outcome.Retry)
		}
		assert.Less(t, slices.Index(j.handled.all(), "small.0"), 50)
		assert.ElementsMatch(t, keyed(60, "hog"), j.of("hog"))
		assert.NotEmpty(t, s.of(delivery.Limited))
	})
}

func TestATenantsBacklogFlowsAtItsRateWithFewCopies(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{Limit: limit.Config{Rate: limit.Per(20, time.Second), Key: byTenant}})
		var calls starts
		s.handle(millpond.SubscriberConfig{Concurrency: 8}, calls.handle)
		s.send(keyed(2000, "hog")...)
		time.Sleep(102 * time.Second)
		assert.Len(t, calls.all(), 2000)
		assert.LessOrEqual(t, calls.mostWithin(time.Second), 22)
		assert.Less(t, len(s.of(delivery.Limited)), 2200)
	})
}

func TestARateAndAnOrderHoldTogether(t *testing.T) {
	instantly(t, func(t *testing.T) {
		policy := ordered()
		policy.Limit = limit.Config{Rate: limit.Per(2, time.Second), Key: byTenant}
		s := newService(t, inMemory, policy)
		j := &journal{t: t}
		s.handle(millpond.SubscriberConfig{Concurrency: 8}, j.handle)
		s.send(keyed(30, "a", "b")...)
		time.Sleep(10 * time.Second)
		assert.InDelta(t, 20, len(j.of("a")), 2)
		time.Sleep(10 * time.Second)
		assert.Equal(t, keyed(30, "a"), j.of("a"))
		assert.Equal(t, keyed(30, "b"), j.of("b"))
	})
}

func TestRetriesAtOnceAndVerySlowRatesAreKeptToo(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{Retry: retry.Config{Immediate: 1}, Limit: limit.Config{Rate: limit.Per(1, time.Hour)}})
		var calls starts
		s.handle(millpond.SubscriberConfig{}, func(msg *message.Message) error {
			if _ = calls.handle(msg); len(calls.all()) == 3 {
				return errBoom
			}
			return nil
		})
		s.send(numbered(4)...)
		time.Sleep(30 * time.Minute)
		s.awaitStates(health.Paused) // with no message in hand for the consumer timeout to take
		time.Sleep(4 * time.Hour)
		assert.Equal(t, numbered(4), idsOf(s.of(delivery.Handled)))
		assert.Equal(t, 1, calls.mostWithin(time.Hour-time.Second))
	})
}

// grantingStore grants whatever is asked, unless it is down.
type grantingStore struct {
	down  atomic.Bool
	calls atomic.Int32
}

func (s *grantingStore) Reserve(_ context.Context, requests []limit.Request) ([]limit.Grant, error) {
	s.calls.Add(1)
	if time.Sleep(ms); s.down.Load() {
		return nil, errBoom
	}
	return []limit.Grant{{Count: requests[0].Count}}, nil
}

func TestWhileTheRatesStoreIsDownNoCallStartsAndOtherwiseItIsAskedForMany(t *testing.T) {
	instantly(t, func(t *testing.T) {
		var store grantingStore
		store.down.Store(true)
		s := newService(t, inMemory, millpond.Policy{Limit: limit.Config{Rate: limit.Per(5000, time.Second), Store: &store}})
		s.handle(millpond.SubscriberConfig{Concurrency: 8}, succeed)
		s.send(numbered(10_000)...)
		time.Sleep(time.Minute)
		s.awaitStates(health.Paused)
		assert.Len(t, s.outcomes.all(), 1, "the pause, and nothing else")

		store.calls.Store(0)
		store.down.Store(false)
		s.await(delivery.Handled, 10_000)
		assert.Less(t, store.calls.Load(), int32(200))
		assert.Len(t, s.of(delivery.Resumed), 1)
	})
}
