package behaviour

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestATenantsMessagesGoOnAfterAPause(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{Limit: limit.Config{Rate: limit.Per(20, time.Second), Key: byTenant}})
		s.handle(millpond.SubscriberConfig{Concurrency: 8}, succeed)
		s.send(keyed(4, "a")...)
		s.await(delivery.Handled, 1)
		require.NoError(t, s.Pause("handler"))
		time.Sleep(time.Second)
		require.NoError(t, s.Resume("handler"))
		time.Sleep(time.Second)
		assert.Equal(t, 4, len(s.of(delivery.Handled)))
	})
}

func TestATenantsRetryAtOnceDelaysNoOtherTenantAndNoStop(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{Retry: retry.Config{Immediate: 2}, Limit: limit.Config{Rate: limit.Per(1, time.Minute), Key: byTenant}})
		var failures starts
		router := s.handle(millpond.SubscriberConfig{}, func(msg *message.Message) error {
			if msg.UUID == "broken" {
				_ = failures.handle(msg)
				return errBoom
			}
			return nil
		})
		s.send("broken", "healthy")
		time.Sleep(time.Second)
		assert.Equal(t, []string{"healthy"}, idsOf(s.of(delivery.Handled)))
		time.Sleep(time.Minute)
		assert.Len(t, failures.all(), 2)

		stopped := time.Now()
		require.NoError(t, router.Close())
		assert.Less(t, time.Since(stopped), time.Second)
	})
}

func TestCallsThatWereHeldUpOnTheirWayDoNotStartTogether(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{Limit: limit.Config{Rate: limit.Per(10, time.Second)}})
		var calls starts
		began := time.Now()
		s.handle(millpond.SubscriberConfig{Concurrency: 64}, calls.handle, func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				if since := time.Since(began); since > time.Second { // as while a crash suspect runs alone
					time.Sleep(6*time.Second - since)
				}
				return next(msg)
			}
		})
		s.send(numbered(100)...)
		time.Sleep(time.Minute)
		assert.Len(t, calls.all(), 100)
		assert.LessOrEqual(t, calls.mostWithin(time.Second), 11)
	})
}

func TestARateFlowsInsideATimeoutThatIsShorterThanItsWait(t *testing.T) {
	instantly(t, func(t *testing.T) {
		limited, err := limit.New(limit.Config{Rate: limit.Per(1, 5*time.Second)})
		require.NoError(t, err)
		var calls starts
		handle := middleware.Timeout(time.Second)(limited(func(msg *message.Message) ([]*message.Message, error) {
			if deadline, _ := msg.Context().Deadline(); time.Until(deadline) < 400*ms {
				t.Error("the wait has used up the call's time")
			}
			return nil, calls.handle(msg)
		}))
		for began := time.Now(); time.Since(began) < time.Minute; {
			_, _ = handle(message.NewMessage("id", nil))
		}
		assert.InDelta(t, 12, len(calls.all()), 1)
	})
}

// distantRate is one bucket with no burst, which takes longer to answer some instances than others.
type distantRate struct {
	next    *atomic.Int64
	latency time.Duration
}

func (s distantRate) Reserve(_ context.Context, requests []limit.Request) ([]limit.Grant, error) {
	time.Sleep(s.latency)
	defer time.Sleep(s.latency)
	now, r := time.Now().UnixNano(), requests[0]
	grant := limit.Grant{First: time.Duration(max(0, s.next.Load()-now))}
	if grant.First <= r.Horizon {
		grant.Count = 1
		s.next.Store(now + int64(grant.First+r.Interval))
	}
	return []limit.Grant{grant}, nil
}

func TestInstancesTakeTurnsAtASlowRate(t *testing.T) {
	instantly(t, func(t *testing.T) {
		var next atomic.Int64
		s := newServiceWith(t, inMemory, func(config *millpond.Config) {
			config.Handlers = map[string]millpond.Policy{}
			for i := range 3 {
				store := distantRate{&next, time.Duration(i+1) * ms}
				config.Handlers[fmt.Sprint(i)] = millpond.Policy{Limit: limit.Config{Rate: limit.Per(2, time.Minute), Store: store}}
			}
		})
		var each [3]starts
		router := s.router()
		for i := range each {
			router.AddConsumerHandler(fmt.Sprint(i), "in", s.subscriber(millpond.SubscriberConfig{}), each[i].handle)
		}
		s.run(router)
		s.send(numbered(300)...)
		time.Sleep(time.Hour)
		assert.InDelta(t, 120, len(s.of(delivery.Handled)), 1)
		for i := range each {
			assert.Greater(t, len(each[i].all()), 10, "or else the messages that it has fetched would wait for the whole backlog")
		}
	})
}
