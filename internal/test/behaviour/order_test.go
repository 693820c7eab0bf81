package behaviour

import (
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
)

var bothTypes = []string{"classic", "quorum"}

func prefetch(n int) func(*amqp.Config) {
	return func(config *amqp.Config) { config.Consume.Qos.PrefetchCount = n }
}

func withDedup() millpond.Policy {
	return millpond.Policy{Dedup: dedup.Config{Store: dedup.NewMemoryStore(0)}}
}

// recorder is a handler that takes a moment, and notes the order of its calls and any overlap.
type recorder struct {
	calls      list[string]
	running    atomic.Int32
	overlapped atomic.Bool
}

func (r *recorder) handle(msg *message.Message) error {
	if r.running.Add(1) > 1 {
		r.overlapped.Store(true)
	}
	defer r.running.Add(-1)
	r.calls.add(msg.UUID)
	time.Sleep(15 * ms)
	return nil
}

func (r *recorder) awaitMore(s *service, total int) {
	before := len(r.calls.all())
	s.until(func() bool { return len(r.calls.all()) >= min(before+1, total) })
}

func (r *recorder) assertInOrder(s *service, total int) {
	s.await(delivery.Handled, total)
	assert.Equal(s.t, numbered(total), r.calls.all())
	assert.False(s.t, r.overlapped.Load(), "two calls ran at once")
	assert.Len(s.t, s.outcomes.all(), total+len(s.of(delivery.Paused))+len(s.of(delivery.Resumed)), "nothing but successes")
}

// There are more restarts than a quorum queue's default delivery limit.
func TestRestartsKeepTheOrder(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		const total = 80
		s := newService(t, open, withDedup(), prefetch(10))
		s.declare("in")
		s.send(numbered(total)...)
		var r recorder
		for range 25 {
			router := s.handle(millpond.SubscriberConfig{}, r.handle)
			r.awaitMore(s, total)
			require.NoError(t, router.Close())
		}
		s.handle(millpond.SubscriberConfig{}, r.handle)
		r.assertInOrder(s, total)
	}, bothTypes...)
}

func TestPausesKeepTheOrder(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		const total = 80
		s := newService(t, open, withDedup(), prefetch(10))
		var r recorder
		require.NoError(t, s.Pause("handler"), "before its first delivery")
		s.handle(millpond.SubscriberConfig{}, r.handle)
		s.send(numbered(total)...)
		for i := range 25 {
			s.awaitStates(health.Paused)
			if i == 5 {
				time.Sleep(6500 * ms) // long enough to give back what was fetched
			}
			require.NoError(t, s.Resume("handler"))
			r.awaitMore(s, total)
			require.NoError(t, s.Pause("handler"))
		}
		require.NoError(t, s.Resume("handler"))
		r.assertInOrder(s, total)
	}, bothTypes...)
}

func TestAStandbyTakesOverOnlyOnceTheOtherHasFinished(t *testing.T) {
	t.Parallel()
	test := func(sole func(*amqp.Config)) func(*testing.T, transport) {
		return func(t *testing.T, open transport) {
			const total = 60
			s := newService(t, open, millpond.Policy{}, prefetch(10), sole)
			var r recorder
			active := s.handle(millpond.SubscriberConfig{}, r.handle)
			s.awaitStates(health.Consuming)
			for i := range 3 {
				standby := s.handle(millpond.SubscriberConfig{}, r.handle)
				s.awaitStates(health.Consuming, health.StandingBy)
				s.send(numbered(total)[i*20 : i*20+19]...)
				r.awaitMore(s, total)
				require.NoError(t, active.Close())
				s.send(numbered(total)[i*20+19]) // by a delivery, a standby learns that it is active
				s.awaitStates(health.Consuming)
				active = standby
			}
			r.assertInOrder(s, total)
		}
	}
	t.Run("single active consumer", func(t *testing.T) {
		eachTransport(t, test(func(config *amqp.Config) { config.Queue.Arguments["x-single-active-consumer"] = true }), bothTypes...)
	})
	t.Run("exclusive consumer", func(t *testing.T) {
		eachTransport(t, test(func(config *amqp.Config) { config.Consume.Exclusive = true }), "classic")
	})
}

func TestInstantAckKeepsCallsApartAtConcurrencyOne(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s, r := newService(t, inMemory, millpond.Policy{}, prefetch(10)), &recorder{}
		s.handle(millpond.SubscriberConfig{}, r.handle, around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			msg.Ack()
			time.Sleep(3 * ms)
			return next(msg)
		})...)
		s.send(numbered(10)...)
		r.assertInOrder(s, 10)
	})
}

func TestPausesRestartsAndOutagesAtRandomRepeatAndMoveNothing(t *testing.T) {
	t.Parallel()
	for seed := range uint64(16) {
		synctest.Test(t, func(t *testing.T) {
			random, store := rand.New(rand.NewPCG(seed, 1)), newDistantStore()
			config := millpond.SubscriberConfig{Concurrency: 1 + 7*int(seed%2)}
			s := newService(t, inMemory, millpond.Policy{Dedup: dedup.Config{Store: store}}, prefetch(1+random.IntN(100)))
			var calls list[string]
			handler := func(msg *message.Message) error {
				calls.add(msg.UUID)
				time.Sleep(time.Duration(crc32.ChecksumIEEE(msg.Payload)%3) * ms)
				return nil
			}
			router := s.handle(config, handler)
			s.send(numbered(600)...)
			for range 30 {
				time.Sleep(time.Duration(random.IntN(12000)) * time.Microsecond)
				long := time.Duration(random.IntN(3)*random.IntN(4000)) * ms
				switch random.IntN(3) {
				case 0:
					require.NoError(t, s.Pause("handler"))
					time.Sleep(long)
					require.NoError(t, s.Resume("handler"))
				case 1:
					store.down.Store(true)
					time.Sleep(long)
					store.down.Store(false)
					time.Sleep(2 * time.Second * time.Duration(random.IntN(5)/4))
				case 2:
					require.NoError(t, router.Close())
					router = s.handle(config, handler)
				}
			}
			s.await(delivery.Handled, 600)
			assert.Len(t, calls.all(), 600, "seed %d", seed)
			if config.Concurrency == 1 {
				assert.True(t, slices.Equal(numbered(600), calls.all()), "seed %d: %v", seed, s.of(delivery.PutOff))
			}
		})
	}
}

func TestRestartsThatFinishNothingMoveNothingWhereThereIsNoDeliveryLimit(t *testing.T) {
	t.Parallel()
	s := newService(t, onRabbitMQ("quorum"), millpond.Policy{}, prefetch(50), func(c *amqp.Config) { c.Queue.Arguments["x-delivery-limit"] = math.MaxInt32 })
	s.declare("in")
	s.send(numbered(20)...)
	require.NoError(t, s.Pause("handler"))
	for range 18 {
		router := s.handle(millpond.SubscriberConfig{}, succeed)
		s.awaitStates(health.Paused)
		require.NoError(t, router.Close())
	}
	require.NoError(t, s.Resume("handler"))
	var r recorder
	s.handle(millpond.SubscriberConfig{}, r.handle)
	r.assertInOrder(s, 20)
}
