package behaviour

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/batch"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

// batches is a batch handler that notes the IDs of each call.
type batches struct {
	result func(ctx context.Context, ids []string, messages []*message.Message) error
	calls  list[[]string]
}

func (b *batches) handler(config batch.Config) message.NoPublishHandlerFunc {
	return batch.Handler(config, func(ctx context.Context, messages []*message.Message) error {
		var ids []string
		for _, msg := range messages {
			ids = append(ids, msg.UUID)
		}
		if b.calls.add(ids); b.result == nil {
			return nil
		}
		return b.result(ctx, ids, messages)
	})
}

func (b *batches) sizes() (sizes []int) {
	for _, call := range b.calls.all() {
		sizes = append(sizes, len(call))
	}
	return sizes
}

func idsOf(outcomes []millpond.Outcome) (ids []string) {
	for _, outcome := range outcomes {
		ids = append(ids, outcome.Message.UUID)
	}
	return ids
}

func TestBatchesFillInOrderWithNoTuningAndHoldNoDuplicate(t *testing.T) {
	for name, singleActive := range map[string]bool{"shared": false, "single active consumer": true} {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, open transport) {
				s := newService(t, open, withDedup(), func(config *amqp.Config) { config.Queue.Arguments["x-single-active-consumer"] = singleActive })
				s.declare("in")
				s.send(numbered(300)...)
				var b batches
				s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Size: 100, Wait: 5 * time.Second}))
				assert.Equal(t, 100, s.await(delivery.Handled, 300)[0].Batch)
				assert.Equal(t, []int{100, 100, 100}, b.sizes())
				assert.Equal(t, numbered(300), slices.Concat(b.calls.all()...))

				s.send(numbered(400)[250:]...)
				s.await(delivery.Handled, 400)
				assert.Equal(t, numbered(400)[300:], slices.Concat(b.calls.all()[3:]...))
				s.await(delivery.Duplicate, 50)
			})
		})
	}
}

func TestABatchIsHandedOverAtItsBytesAfterItsWaitAndAtAStop(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{})
		var b batches
		router := s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{MaxBytes: 10, Wait: time.Minute}))
		s.send("aaaa", "bbbb", "cccc", "a long one alone", "dd")
		time.Sleep(time.Second)
		assert.Equal(t, []int{2, 1, 1}, b.sizes())
		time.Sleep(time.Minute)
		assert.Equal(t, []int{2, 1, 1, 1}, b.sizes())

		s.send("e", "f")
		time.Sleep(time.Second)
		stopped := time.Now()
		require.NoError(t, router.Close())
		assert.Less(t, time.Since(stopped), time.Second)
		assert.Len(t, s.of(delivery.Handled), 7)
	})
}

func TestConcurrencyCountsBatches(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{})
		s.declare("in")
		s.send(numbered(120)...)
		b := batches{result: func(context.Context, []string, []*message.Message) error { time.Sleep(time.Minute); return nil }}
		s.handle(millpond.SubscriberConfig{Concurrency: 3}, b.handler(batch.Config{Size: 20, Wait: time.Second}))
		time.Sleep(30 * time.Second)
		assert.Equal(t, []int{20, 20, 20}, b.sizes())
		time.Sleep(2 * time.Minute)
		assert.Len(t, s.of(delivery.Handled), 120)
	})
}

func TestEachMessageOfABatchKeepsItsOwnFate(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s := newService(t, open, steps(time.Hour))
		s.declare("in")
		s.send("good", "failed", "permanent", "later", "nacked")
		b := batches{result: func(_ context.Context, _ []string, messages []*message.Message) error {
			messages[4].Nack()
			return errors.Join(batch.Fail(messages[0], nil), batch.Fail(messages[1], errBoom),
				batch.Fail(messages[2], retry.Permanent(errBoom)), batch.Fail(messages[3], retry.After(errBoom, 2*time.Hour)))
		}}
		s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Size: 5, Wait: time.Minute}))

		delays := map[string]time.Duration{}
		for _, outcome := range s.await(delivery.Retried, 3) {
			delays[outcome.Message.UUID] = outcome.Delay
		}
		assert.Equal(t, map[string]time.Duration{"failed": time.Hour, "nacked": time.Hour, "later": 2 * time.Hour}, delays)
		assert.Equal(t, []string{"permanent"}, idsOf(s.await(delivery.Parked, 1)))
		assert.Equal(t, []string{"good"}, idsOf(s.await(delivery.Handled, 1)))
		assert.Len(t, b.calls.all(), 1)
	})
}

func TestSplittingFindsTheBadMessagesAndSparesTheirNeighbours(t *testing.T) {
	hang := func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
	for name, c := range map[string]struct {
		bad      []string
		fail     func(context.Context) error
		maxCalls int
	}{
		"an error":           {[]string{"57"}, func(context.Context) error { return errBoom }, 12},
		"a panic":            {[]string{"0"}, func(context.Context) error { panic("boom") }, 4},
		"a timeout":          {[]string{"99"}, hang, 12},
		"several":            {[]string{"3", "40", "41", "42", "43", "98"}, func(context.Context) error { return errBoom }, 40},
		"the first few":      {[]string{"0", "1", "2", "3"}, func(context.Context) error { return errBoom }, 14},
		"a permanent error":  {[]string{"0", "1", "2", "99"}, func(context.Context) error { return retry.Permanent(errBoom) }, 20},
		"an outage":          {numbered(100), func(context.Context) error { return errBoom }, 4},
		"a request to wait":  {numbered(100), func(context.Context) error { return retry.After(errBoom, time.Hour) }, 1},
		"an exit of its own": {numbered(100), func(context.Context) error { runtime.Goexit(); return nil }, 1},
	} {
		t.Run(name, func(t *testing.T) {
			instantly(t, func(t *testing.T) {
				policy := steps(time.Hour)
				policy.Timeout = time.Second
				s := newService(t, inMemory, policy)
				s.declare("in")
				s.send(numbered(100)...)
				b := batches{result: func(ctx context.Context, ids []string, _ []*message.Message) error {
					if slices.ContainsFunc(ids, func(id string) bool { return slices.Contains(c.bad, id) }) {
						return c.fail(ctx)
					}
					return nil
				}}
				s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Wait: time.Second}))
				time.Sleep(time.Minute)
				assert.ElementsMatch(t, c.bad, idsOf(append(s.of(delivery.Retried), s.of(delivery.Parked)...)))
				assert.Len(t, s.of(delivery.Handled), 100-len(c.bad))
				assert.LessOrEqual(t, len(b.calls.all()), c.maxCalls, "%v", b.sizes())
			})
		})
	}
}

func TestTheBrakeCountsABatchOnceAndNotAtAllIfAnyOfItSucceeded(t *testing.T) {
	instantly(t, func(t *testing.T) {
		policy := steps(time.Hour)
		policy.Brake.Failures = 3
		s := newService(t, inMemory, policy)
		var down atomic.Bool
		b := batches{result: func(_ context.Context, _ []string, messages []*message.Message) (err error) {
			for _, msg := range messages {
				if n, _ := strconv.Atoi(msg.UUID); n%10 != 0 || down.Load() {
					err = errors.Join(err, batch.Fail(msg, errBoom))
				}
			}
			return err
		}}
		s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Size: 10}))
		s.send(numbered(100)...)
		time.Sleep(time.Minute)
		assert.Len(t, s.of(delivery.Retried), 90)
		assert.Empty(t, s.of(delivery.Paused))

		down.Store(true)
		s.send(numbered(200)[100:]...)
		time.Sleep(500 * ms)
		assert.Len(t, s.of(delivery.Paused), 1)
		assert.Len(t, s.of(delivery.Retried), 90+20, "two batches spent a retry, and the third engaged the brake")
	})
}

func TestBatchesKeepTheOrderOfEachKey(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s := newService(t, open, ordered(300*ms))
		keys := numbered(20)
		s.declare("in")
		s.send(keyed(10, keys...)...)
		j := &journal{t: t, fail: func(msg *message.Message) error {
			if msg.UUID == "7.2" && retry.Count(msg.Context()) == 0 {
				return errBoom
			}
			return nil
		}}
		b := batches{result: func(_ context.Context, _ []string, messages []*message.Message) (err error) {
			for _, msg := range messages {
				err = errors.Join(err, batch.Fail(msg, j.handle(msg)))
			}
			return err
		}}
		s.handle(millpond.SubscriberConfig{Concurrency: 2}, b.handler(batch.Config{}))
		s.await(delivery.Handled, 200)
		for _, key := range keys {
			assert.Equal(t, keyed(10, key), j.of(key))
		}
		assert.Less(t, len(b.calls.all()), 100)
	})
}
