package behaviour

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/batch"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

// oneByOne is a batch handler's result where it gives each message to handle.
func oneByOne(handle message.NoPublishHandlerFunc) func(context.Context, []string, []*message.Message) error {
	return func(_ context.Context, _ []string, messages []*message.Message) (err error) {
		for _, msg := range messages {
			err = errors.Join(err, batch.Fail(msg, handle(msg)))
		}
		return err
	}
}

func TestAPanicNeverCountsTheRestOfItsBatchAsHandled(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, steps(time.Hour))
		var done list[string]
		b := batches{result: func(_ context.Context, _ []string, messages []*message.Message) error {
			for _, msg := range messages {
				if msg.UUID == "3" {
					panic(batch.Fail(msg, errBoom))
				}
				done.add(msg.UUID)
			}
			return nil
		}}
		s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{}))
		s.send(numbered(10)...)
		handled := idsOf(s.await(delivery.Handled, 9))
		assert.Subset(t, done.all(), handled)
	})
}

func TestTwoBatchHandlersOnOneQueueEachGetTheirOwnMessages(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{})
		var charges, refunds batches
		handlers := map[string]message.NoPublishHandlerFunc{"charge": charges.handler(batch.Config{}), "refund": refunds.handler(batch.Config{})}
		s.handle(millpond.SubscriberConfig{}, func(msg *message.Message) error { return handlers[keyOf(msg.UUID)](msg) })
		s.send(slices.Concat(keyed(5, "charge"), keyed(5, "refund"))...)
		s.await(delivery.Handled, 10)
		assert.Equal(t, [][]string{keyed(5, "charge")}, charges.calls.all())
		assert.Equal(t, [][]string{keyed(5, "refund")}, refunds.calls.all())
	})
}

func TestATimeoutBlamesOnlyTheSlowMessageOfABatch(t *testing.T) {
	work := func(ctx context.Context, ids ...string) error {
		if slices.Contains(ids, "7") {
			<-ctx.Done()
		}
		return ctx.Err()
	}
	for name, result := range map[string]func(context.Context, []string, []*message.Message) error{
		"together":   func(ctx context.Context, ids []string, _ []*message.Message) error { return work(ctx, ids...) },
		"one by one": oneByOne(func(msg *message.Message) error { return work(msg.Context(), msg.UUID) }),
	} {
		for _, watermills := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", Watermill's ", watermills), func(t *testing.T) {
				instantly(t, func(t *testing.T) {
					policy, outer := steps(time.Hour), []message.HandlerMiddleware{middleware.Timeout(time.Second)}
					if !watermills {
						policy.Timeout, outer = time.Second, nil
					}
					s, b := newService(t, inMemory, policy), batches{result: result}
					s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Wait: 2 * time.Second}), outer...)
					s.send(numbered(20)...)
					time.Sleep(time.Minute)
					require.Equal(t, []string{"7"}, idsOf(s.of(delivery.Retried)))
					assert.Equal(t, !watermills, errors.Is(s.of(delivery.Retried)[0].Err, millpond.ErrTimeout))
					assert.Len(t, s.of(delivery.Handled), 19)
				})
			})
		}
	}
}

func TestEachMessageOfABatchHasOnlyItsOwnContextValues(t *testing.T) {
	instantly(t, func(t *testing.T) {
		type tenant struct{}
		s := newService(t, inMemory, millpond.Policy{})
		var seen list[any]
		b := batches{result: oneByOne(func(msg *message.Message) error { seen.add(msg.Context().Value(tenant{})); return nil })}
		s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{}), middleware.InstantAck, func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				if msg.UUID != "none" {
					msg.SetContext(context.WithValue(msg.Context(), tenant{}, msg.UUID))
				}
				return next(msg)
			}
		})
		s.send("a", "none", "b")
		s.await(delivery.Handled, 3)
		assert.Equal(t, []any{"a", nil, "b"}, seen.all())
		assert.Equal(t, []int{3}, b.sizes())
	})
}

func TestRetriesInPlaceKeepTheQueuesOrderAcrossBatches(t *testing.T) {
	for _, immediate := range []int{0, 1} {
		t.Run(fmt.Sprint(immediate, " at once"), func(t *testing.T) {
			eachTransport(t, func(t *testing.T, open transport) {
				policy := steps(100*ms, 100*ms)
				policy.Retry.Wait, policy.Retry.Immediate = retry.InPlace, immediate
				s := newService(t, open, policy)
				s.declare("in")
				s.send(numbered(60)...)
				var done list[[]string]
				b := batches{result: func(_ context.Context, ids []string, messages []*message.Message) error {
					if at := slices.Index(ids, "13"); at >= 0 && retry.Count(messages[at].Context()) < 2 {
						return errBoom
					}
					done.add(ids)
					return nil
				}}
				s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Size: 10}))
				s.await(delivery.Handled, 60)
				assert.Equal(t, numbered(60), slices.Concat(done.all()...))
				assert.Equal(t, []string{"13", "13"}, idsOf(s.of(delivery.Retried)))
			})
		})
	}
}

func TestTheSameFewBadMessagesDoNotEngageTheBrakeByFailingTogether(t *testing.T) {
	instantly(t, func(t *testing.T) {
		policy := steps(time.Second, time.Second, time.Second, time.Second)
		policy.Brake.Failures = 3
		s := newService(t, inMemory, policy)
		b := batches{result: oneByOne(func(*message.Message) error { return errBoom })}
		s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Wait: time.Second}))
		s.send("a", "b")
		time.Sleep(time.Minute)
		assert.Zero(t, len(s.of(delivery.Paused)))
		assert.Equal(t, 2, len(s.of(delivery.Parked)))
	})
}

func TestABatchThatHasLostItsConnectionIsNotHandedOver(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	proxy := testenv.NewProxy(t, url)
	s := newService(t, func(_ *testing.T, config millpond.Config) (pond, error) {
		config.AMQP.Connection.AmqpURI = proxy.URL()
		return millpond.New(config)
	}, millpond.Policy{})
	var b batches
	var joining atomic.Int32
	join := b.handler(batch.Config{Size: 3, Wait: time.Minute})
	s.handle(millpond.SubscriberConfig{}, func(msg *message.Message) error { joining.Add(1); return join(msg) })
	s.send("a", "b")
	s.until(func() bool { return joining.Load() == 3 }) // the first comes twice

	proxy.Refuse()
	proxy.Cut()
	s.awaitStates(health.Reconnecting)
	s.await(delivery.Interrupted, 2)
	assert.Empty(t, b.calls.all(), "another instance may have them by now")
	proxy.Restore()
	s.until(func() bool { return s.Health().Connected && joining.Load() == 5 })
	s.send("c")
	assert.ElementsMatch(t, []string{"a", "b", "c"}, idsOf(s.await(delivery.Handled, 3)))
}

func TestBatchesFillInOrderWithNoMiddleware(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, millpond.Policy{Skip: true})
		s.declare("in")
		s.send(numbered(20)...)
		var b batches
		s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{Size: 10}))
		time.Sleep(time.Minute)
		assert.Equal(t, [][]string{numbered(10), numbered(20)[10:]}, b.calls.all())
	})
}

func TestAMessageThatNeverFailedAloneIsNotParkedWithItsBatch(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, steps(time.Second))
		b := batches{result: func(_ context.Context, ids []string, _ []*message.Message) error {
			if slices.ContainsFunc(ids, func(id string) bool { return keyOf(id) == "bad" }) {
				return errBoom
			}
			return nil
		}}
		s.handle(millpond.SubscriberConfig{}, b.handler(batch.Config{}))
		s.send(slices.Concat(keyed(20, "bad")[:10], keyed(1, "good"), keyed(20, "bad")[10:])...)
		time.Sleep(10 * time.Minute)
		assert.ElementsMatch(t, keyed(20, "bad"), idsOf(s.of(delivery.Parked)))
		assert.Equal(t, []string{"good.0"}, idsOf(s.of(delivery.Handled)))
	})
}
