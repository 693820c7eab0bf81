package behaviour

import (
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// blocker is a handler whose calls on a "slow" message last until it is released.
type blocker struct {
	running atomic.Int32
	release chan struct{}
}

func newBlocker() *blocker { return &blocker{release: make(chan struct{})} }

func (b *blocker) handle(msg *message.Message) error {
	if strings.HasPrefix(msg.UUID, "slow") {
		b.running.Add(1)
		<-b.release
	}
	return nil
}

func slow(n int) []string {
	ids := numbered(n)
	for i := range ids {
		ids[i] = "slow" + ids[i]
	}
	return ids
}

func TestSlowJobsAreSharedWithAnInstanceThatComesLater(t *testing.T) {
	t.Parallel()
	for name, quickOnes := range map[string]int{"from the start": 0, "after quick ones": 3000} {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, open transport) {
				s, b := newService(t, open, withDedup()), newBlocker()
				s.handle(millpond.SubscriberConfig{Concurrency: 2}, b.handle)
				s.send(append(numbered(quickOnes), slow(20)...)...)
				s.until(func() bool { return b.running.Load() == 2 })

				s.handle(millpond.SubscriberConfig{Concurrency: 18}, b.handle)
				s.until(func() bool { return b.running.Load() == 20 })
				close(b.release)
				s.await(delivery.Handled, quickOnes+20)
				assert.Len(t, s.outcomes.all(), quickOnes+20, "nothing was put off or repeated")
			}, bothTypes...)
		})
	}
}

func TestPrefetchSetsTheWindowExactly(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s, hoarder, other := newService(t, open, millpond.Policy{}), newBlocker(), newBlocker()
		s.declare("in")
		s.send(slow(20)...)
		s.handle(millpond.SubscriberConfig{Concurrency: 2, Prefetch: 7}, hoarder.handle)
		s.until(func() bool { return hoarder.running.Load() == 2 })
		close(other.release)
		s.handle(millpond.SubscriberConfig{}, other.handle)
		s.await(delivery.Handled, 13)
		close(hoarder.release)
		s.await(delivery.Handled, 20)
		assert.EqualValues(t, 7, hoarder.running.Load())
	})
}

// Held for a second each, these would outlast the test's patience.
func TestMessagesFilteredBehindInstantAckDoNotStallTheQueue(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s := newService(t, open, millpond.Policy{})
		filter := around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			if !strings.HasSuffix(msg.UUID, "0") {
				return nil, nil
			}
			return next(msg)
		})
		s.handle(millpond.SubscriberConfig{}, func(*message.Message) error { return nil }, middleware.InstantAck, filter[0])
		s.send(numbered(101)...)
		s.await(delivery.Handled, 11)
	})
}

func TestALoneMessageWaitsForNoBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newService(t, inMemory, withDedup())
		s.handle(millpond.SubscriberConfig{Concurrency: 64}, func(*message.Message) error { return nil })
		s.send(numbered(500)...)
		s.await(delivery.Handled, 500)
		sent := time.Now()
		s.send("lone")
		assert.Equal(t, sent, s.await(delivery.Handled, 501)[500].Started)
	})
}

func TestSlowJobsAreSharedAfterARestart(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s, b := newService(t, inMemory, millpond.Policy{}), newBlocker()
		defer close(b.release)
		s.declare("in")
		s.send(append(numbered(300), slow(20)...)...)
		earlier := s.subscriber(millpond.SubscriberConfig{Prefetch: 400})
		_, err := earlier.Subscribe(t.Context(), "in")
		require.NoError(t, err)
		require.NoError(t, earlier.Close())

		s.handle(millpond.SubscriberConfig{Concurrency: 2}, func(msg *message.Message) error { time.Sleep(ms); return b.handle(msg) })
		s.until(func() bool { return b.running.Load() == 2 })
		s.handle(millpond.SubscriberConfig{Concurrency: 18}, b.handle)
		time.Sleep(time.Hour)
		assert.EqualValues(t, 20, b.running.Load())
	})
}

func TestSlowJobsAreSharedAmongInstancesThatWereAllQuick(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s, b := newService(t, inMemory, millpond.Policy{}), newBlocker()
		defer close(b.release)
		handler := func(msg *message.Message) error { time.Sleep(ms); return b.handle(msg) }
		s.handle(millpond.SubscriberConfig{Concurrency: 2}, handler)
		s.handle(millpond.SubscriberConfig{Concurrency: 2}, handler)
		s.send(append(numbered(3000), slow(40)...)...)
		time.Sleep(time.Minute)
		s.handle(millpond.SubscriberConfig{Concurrency: 36}, b.handle)
		time.Sleep(time.Hour)
		assert.EqualValues(t, 40, b.running.Load())
	})
}
