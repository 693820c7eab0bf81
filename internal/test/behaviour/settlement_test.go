package behaviour

import (
	"cmp"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/metrics"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

type (
	outputs     = []*message.Message
	middlewares = []message.HandlerMiddleware
)

func returning(err error) message.HandlerFunc {
	return func(*message.Message) (outputs, error) { return nil, err }
}

func around(do func(next message.HandlerFunc, msg *message.Message) (outputs, error)) middlewares {
	return middlewares{func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) (outputs, error) { return do(next, msg) }
	}}
}

type failingPublisher struct{}

func (failingPublisher) Publish(string, ...*message.Message) error { return errBoom }
func (failingPublisher) Close() error                              { return nil }

// Each message is allowed one retry, and dedup is on.
func TestHowAMessageIsSettled(t *testing.T) {
	t.Parallel()
	handled, parked := []delivery.Kind{delivery.Handled}, []delivery.Kind{delivery.Retried, delivery.Parked}
	withOutput := func(*message.Message) (outputs, error) { return outputs{message.NewMessage("out", nil)}, nil }
	awaitCancel := func(msg *message.Message) (outputs, error) {
		<-msg.Context().Done()
		return nil, msg.Context().Err()
	}
	slowFailure := func(*message.Message) (outputs, error) {
		time.Sleep(50 * ms)
		return nil, errBoom
	}
	instantAck, timeout := middlewares{middleware.InstantAck}, middlewares{middleware.Timeout(200 * ms)}

	for name, c := range map[string]struct {
		outer, inner middlewares
		handler      message.HandlerFunc
		publisher    message.Publisher
		topic        string
		timeout      time.Duration
		calls        int32
		outcomes     []delivery.Kind
		reason       string
	}{
		"a success":         {handler: returning(nil), calls: 1, outcomes: handled},
		"an output":         {handler: withOutput, calls: 1, outcomes: handled},
		"an error":          {handler: returning(errBoom), calls: 2, outcomes: parked, reason: "boom"},
		"a permanent error": {handler: returning(retry.Permanent(errBoom)), calls: 1, outcomes: parked[1:], reason: "boom"},
		"a panic":           {handler: func(*message.Message) (outputs, error) { panic("nil map") }, calls: 2, outcomes: parked, reason: "panic: nil map"},
		"Ack and an error": {calls: 2, outcomes: parked, reason: "boom", handler: func(msg *message.Message) (outputs, error) {
			msg.Ack()
			return nil, errBoom
		}},
		"Nack alone": {calls: 2, outcomes: parked, reason: "Nack", handler: func(msg *message.Message) (outputs, error) {
			msg.Nack()
			return nil, nil
		}},
		"another publisher fails":  {handler: withOutput, publisher: failingPublisher{}, calls: 2, outcomes: parked, reason: "publish"},
		"Timeout outside":          {outer: timeout, handler: awaitCancel, calls: 2, outcomes: parked, reason: "deadline"},
		"Timeout inside":           {inner: timeout, handler: awaitCancel, calls: 2, outcomes: parked, reason: "deadline"},
		"InstantAck outside":       {outer: instantAck, handler: slowFailure, calls: 2, outcomes: parked, reason: "boom"},
		"InstantAck inside":        {inner: instantAck, handler: slowFailure, calls: 2, outcomes: parked, reason: "boom"},
		"InstantAck and an output": {outer: instantAck, handler: withOutput, calls: 1, outcomes: handled},
		"a failure outside, after us": {handler: returning(nil), calls: 2, outcomes: parked, outer: around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			_, _ = next(msg)
			return nil, errBoom
		})},
		"a failure outside, before us": {handler: returning(nil), outcomes: parked, reason: "in front", outer: around(func(message.HandlerFunc, *message.Message) (outputs, error) {
			return nil, errBoom
		})},
		"a panic outside": {handler: returning(nil), outcomes: parked, reason: "in front", outer: around(func(message.HandlerFunc, *message.Message) (outputs, error) {
			panic(errBoom)
		})},
		"Goexit": {calls: 2, outcomes: parked, reason: "Goexit", handler: func(*message.Message) (outputs, error) {
			runtime.Goexit()
			return nil, nil
		}},
		"the policy's Timeout": {timeout: 50 * ms, handler: awaitCancel, calls: 2, outcomes: parked, reason: "longer than its Timeout of 50ms"},
		"a success past the policy's Timeout": {timeout: 50 * ms, calls: 1, outcomes: handled, handler: func(msg *message.Message) (outputs, error) {
			<-msg.Context().Done()
			return withOutput(msg)
		}},
		"InstantAck long before us": {handler: returning(errBoom), calls: 2, outcomes: parked, reason: "boom", outer: around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			msg.Ack()
			time.Sleep(1200 * ms)
			return next(msg)
		})},
		"an output that no queue takes":        {handler: withOutput, topic: "nowhere", calls: 1, outcomes: []delivery.Kind{delivery.OutputParked, delivery.Handled}},
		"an invalid output":                    {handler: withOutput, topic: " ", calls: 2, outcomes: parked, reason: "the queue name is blank"},
		"an invalid output, behind InstantAck": {outer: instantAck, handler: withOutput, topic: " ", calls: 2, outcomes: parked, reason: "the queue name is blank"},
		"a call repeated outside": {handler: returning(nil), calls: 2, outcomes: handled, outer: around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			_, _ = next(msg)
			return next(msg)
		})},
	} {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, open transport) {
				policy := steps(20 * ms)
				policy.Dedup.Store = dedup.NewMemoryStore(0)
				policy.Timeout = c.timeout
				s := newService(t, open, policy)
				s.declare("out")
				publisher := c.publisher
				if publisher == nil {
					publisher = s.Publisher()
				}
				var calls atomic.Int32
				router := s.router(c.outer...)
				router.AddMiddleware(c.inner...)
				router.AddSubscriberDecorators(metrics.NewPrometheusMetricsBuilder(prometheus.NewRegistry(), "", "").DecorateSubscriber) // it watches each message's ack
				router.AddHandler("handler", "in", s.subscriber(millpond.SubscriberConfig{}), cmp.Or(c.topic, "out"), publisher, func(msg *message.Message) (outputs, error) {
					calls.Add(1)
					return c.handler(msg)
				})
				s.run(router)
				s.send("job")

				s.until(func() bool { return len(s.outcomes.all()) >= len(c.outcomes) })
				assert.NoError(t, router.Close())
				var kinds []delivery.Kind
				for _, outcome := range s.outcomes.all() {
					kinds = append(kinds, outcome.Kind)
					if c.reason != "" {
						assert.ErrorContains(t, outcome.Err, c.reason)
					}
				}
				assert.ElementsMatch(t, c.outcomes, kinds)
				assert.Equal(t, c.calls, calls.Load())
			})
		})
	}
}

func TestAFirstFailureInFrontIsNotDropped(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, steps(20*ms), func(c *amqp.Config) { c.Consume.NoRequeueOnNack = true })
		s.handle(millpond.SubscriberConfig{}, succeed, around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			if msg.UUID != "good" {
				return nil, errBoom
			}
			return next(msg)
		})...)
		s.send("bad1", "good", "bad2")
		time.Sleep(time.Minute)
		assert.Len(t, s.of(delivery.Parked), 2)
	})
}

func TestAHandlerWithoutTheMiddlewareDiscardsNothing(t *testing.T) {
	instantly(t, func(t *testing.T) {
		policy := steps(20 * ms)
		policy.Poison.Action = poison.Discard
		s := newService(t, inMemory, policy)
		router := message.NewDefaultRouter(watermill.NopLogger{})
		router.AddConsumerHandler("metrics", "other", s.subscriber(millpond.SubscriberConfig{}), succeed).AddMiddleware(s.Middleware)
		router.AddConsumerHandler("payments", "in", s.subscriber(millpond.SubscriberConfig{}), func(*message.Message) error { return errBoom })
		s.run(router)
		s.send("payment")
		time.Sleep(time.Minute)
		assert.Empty(t, s.of(delivery.Discarded))
		assert.Len(t, s.of(delivery.Parked), 1)
	})
}

func TestAFailureInFrontGetsItsRetriesWhateverCameFirst(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, steps(20*ms, 20*ms))
		s.handle(millpond.SubscriberConfig{}, succeed, around(func(next message.HandlerFunc, msg *message.Message) (outputs, error) {
			if msg.UUID == "bad" {
				return nil, errBoom
			}
			return next(msg)
		})...)
		givenUp := message.NewMessage("given up, and not yet parked", nil)
		givenUp.Metadata = delivery.Record{Queue: "in", Reason: "boom"}.Headers()
		require.NoError(t, s.Publisher().Publish("in", givenUp))
		s.send("bad")
		s.await(delivery.Parked, 2)
		assert.Equal(t, 2, len(s.of(delivery.Retried)))
	})
}
