package integration

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

func declare(t *testing.T, r *testpond.Service, queue string, arguments amqp091.Table) {
	t.Helper()
	_, err := testenv.Channel(t, r.URL).QueueDeclare(queue, true, false, false, false, arguments)
	require.NoError(t, err)
}

// assertSettledOnce checks that a test pond's one message was parked after one retry, and left no other copy.
func assertSettledOnce(t *testing.T, r *testpond.Service, calls *testpond.Calls) {
	t.Helper()
	r.Await(delivery.Parked, 1)
	require.NoError(t, r.Router.Close())
	calls.AssertGaps(t, "job", 50*ms)
	r.AwaitDepth(r.Queue+".dlq", 1)
	r.AwaitDepth(r.Queue, 0)
}

func TestAPanicOrAnErrorWithOutputsIsAFailureAndPublishesNothing(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(50 * ms)})
	declare(t, r, r.Queue+"-out", nil)
	var calls testpond.Calls
	r.Router.AddHandler("handler", r.Queue, r.Subscriber(millpond.SubscriberConfig{}), r.Queue+"-out", r.Publisher(), func(msg *message.Message) ([]*message.Message, error) {
		if calls.Add(msg) == 1 {
			return []*message.Message{message.NewMessage("out", nil)}, errBoom
		}
		panic("nil map")
	})
	r.Run()
	r.Send(r.Queue, "job")

	assertSettledOnce(t, r, &calls)
	reason := testenv.Take(t, r.URL, r.Queue+".dlq").Headers["reason_poisoned"]
	assert.Contains(t, reason, "panic: nil map")
	assert.Contains(t, reason, "handler_test.go")
	assert.Equal(t, 0, testenv.Depth(t, r.URL, r.Queue+"-out"))
}

func TestHandlersAndMiddlewareThatSettleOrTimeOutByThemselves(t *testing.T) {
	waitForTimeout := func(msg *message.Message) error {
		assert.NoError(t, msg.Context().Err(), "each call starts with a live context")
		<-msg.Context().Done()
		return msg.Context().Err()
	}
	timeout := []message.HandlerMiddleware{middleware.Timeout(300 * ms)}
	instantAck := []message.HandlerMiddleware{middleware.InstantAck}
	slowFailure := func(*message.Message) error { return <-afterPause(errBoom) }
	cases := map[string]struct {
		outer, inner []message.HandlerMiddleware
		handle       message.NoPublishHandlerFunc
	}{
		"Timeout outside":    {outer: timeout, handle: waitForTimeout},
		"Timeout inside":     {inner: timeout, handle: waitForTimeout},
		"InstantAck outside": {outer: instantAck, handle: slowFailure},
		"InstantAck inside":  {inner: instantAck, handle: slowFailure},
		"Ack and an error":   {handle: func(msg *message.Message) error { msg.Ack(); return errBoom }},
		"Nack and an error":  {handle: func(msg *message.Message) error { msg.Nack(); return errBoom }},
		"Nack alone":         {handle: func(msg *message.Message) error { msg.Nack(); return nil }},
	}
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		for name, c := range cases {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
				r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(50 * ms)}, c.outer...)
				r.Router.AddMiddleware(c.inner...)
				var calls testpond.Calls
				r.Router.AddConsumerHandler("handler", r.Queue, subscribe(r, config), func(msg *message.Message) error {
					calls.Add(msg)
					return c.handle(msg)
				})
				r.Run()
				r.Send(r.Queue, "job")
				assertSettledOnce(t, r, &calls)
			})
		}
	})
}

// afterPause stands for work that outlasts an early ack.
func afterPause(err error) <-chan error {
	done := make(chan error, 1)
	time.AfterFunc(150*ms, func() { done <- err })
	return done
}

// failsTwice is a publisher that is not the pond's.
type failsTwice struct {
	message.Publisher
	calls atomic.Int32
}

func (p *failsTwice) Publish(topic string, messages ...*message.Message) error {
	if p.calls.Add(1) <= 2 {
		return errors.New("the other broker is down")
	}
	return p.Publisher.Publish(topic, messages...)
}

func TestAnOutputThatAnotherPublisherFailsBacksOffAndIsNotDeduplicatedAway(t *testing.T) {
	testUnpublishableOutput(t)
}

func TestAnOutputThatAnotherPublisherFailsIsRetriedEvenBehindInstantAck(t *testing.T) {
	testUnpublishableOutput(t, middleware.InstantAck)
}

func testUnpublishableOutput(t *testing.T, outer ...message.HandlerMiddleware) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
		policy := withSteps(100*ms, 200*ms, time.Hour)
		policy.Dedup.Store = dedup.NewMemoryStore(0)
		r := testpond.New(t, millpond.Config{AMQP: config, Default: policy}, outer...)
		r.Router.AddPlugin(r.Plugin)
		declare(t, r, r.Queue+"-out", nil)
		var calls testpond.Calls
		r.Router.AddHandler("handler", r.Queue, subscribe(r, config), r.Queue+"-out", &failsTwice{Publisher: r.Publisher()}, func(msg *message.Message) ([]*message.Message, error) {
			calls.Add(msg)
			return []*message.Message{message.NewMessage("out", []byte("receipt"))}, nil
		})
		r.Run()
		r.Send(r.Queue, "job")

		r.Await(delivery.Handled, 1)
		calls.AssertGaps(t, "job", 100*ms, 200*ms)
		assert.ErrorContains(t, r.Await(delivery.Retried, 2)[0].Err, "the other broker is down")
		r.AwaitDepth(r.Queue+"-out", 1)
	})
}

func TestAForwardedMessageHasAFullBudgetDownstream(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(10*ms, 10*ms)})
	subscriber := r.Subscriber(millpond.SubscriberConfig{})
	r.Router.AddHandler("first", r.Queue, subscriber, r.Queue+"-next", r.Publisher(), func(msg *message.Message) ([]*message.Message, error) {
		if retry.Count(msg.Context()) < 2 {
			return nil, errBoom
		}
		return []*message.Message{msg}, nil
	})
	var calls testpond.Calls
	r.Router.AddConsumerHandler("second", r.Queue+"-next", subscriber, func(msg *message.Message) error {
		calls.Add(msg)
		return errBoom
	})
	r.Run()
	sent := typedMessage()
	sendRaw(t, r, sent)

	assertIntact(t, sent, testenv.Take(t, r.URL, r.Queue+"-next.dlq"))
	calls.AssertGaps(t, string(sent.Body), 10*ms, 10*ms)
}

func TestASkippedHandlersNackWaitsInATierAndOutlastsTheDeliveryLimit(t *testing.T) {
	t.Parallel()
	config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
	config.Queue.Arguments["x-delivery-limit"] = 1
	r := testpond.New(t, millpond.Config{AMQP: config, Default: millpond.Policy{Skip: true}})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		if calls.Add(msg) < 4 {
			return errBoom
		}
		return nil
	})
	r.Send(r.Queue, "job")

	require.Eventually(t, func() bool { return len(calls.Of("job")) == 4 }, testpond.Patience, testpond.Tick)
	calls.AssertGaps(t, "job", time.Second, time.Second, time.Second)
}

func TestMiddlewareAddedTwiceAppliesOnce(t *testing.T) {
	t.Parallel()
	policy := withSteps(50 * ms)
	policy.Dedup.Store = dedup.NewMemoryStore(0)
	r := testpond.New(t, millpond.Config{Default: policy})
	r.Router.AddMiddleware(r.Middleware)
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		calls.Add(msg)
		return errBoom
	})
	r.Send(r.Queue, "job")
	assertSettledOnce(t, r, &calls)
}

type orderPlaced struct{ ID string }

func TestCQRSProcessorsGetPoliciesByHandlerName(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Handlers: map[string]millpond.Policy{
		"command": withSteps(10 * ms), "event": withSteps(10*ms, 10*ms), "group": withSteps(10*ms, 10*ms, 10*ms),
	}})
	r.Router.AddPlugin(r.Plugin)
	subscriber, marshaler := r.Subscriber(millpond.SubscriberConfig{}), cqrs.JSONMarshaler{}
	var calls atomic.Int32
	fail := func(context.Context, *orderPlaced) error {
		calls.Add(1)
		return errBoom
	}
	commands, err := cqrs.NewCommandProcessorWithConfig(r.Router, cqrs.CommandProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) {
			return r.Queue + "command", nil
		},
		SubscriberConstructor: func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return subscriber, nil
		},
		Marshaler: marshaler,
	})
	require.NoError(t, err)
	require.NoError(t, commands.AddHandlers(cqrs.NewCommandHandler("command", fail)))
	events, err := cqrs.NewEventProcessorWithConfig(r.Router, cqrs.EventProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return r.Queue + "event", nil },
		SubscriberConstructor: func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return subscriber, nil
		},
		Marshaler: marshaler,
	})
	require.NoError(t, err)
	require.NoError(t, events.AddHandlers(cqrs.NewEventHandler("event", fail)))
	groups, err := cqrs.NewEventGroupProcessorWithConfig(r.Router, cqrs.EventGroupProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.EventGroupProcessorGenerateSubscribeTopicParams) (string, error) {
			return r.Queue + "group", nil
		},
		SubscriberConstructor: func(cqrs.EventGroupProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return subscriber, nil
		},
		Marshaler: marshaler,
	})
	require.NoError(t, err)
	require.NoError(t, groups.AddHandlersGroup("group", cqrs.NewGroupEventHandler(fail)))
	r.Run()
	for _, name := range []string{"command", "event", "group"} {
		msg, err := marshaler.Marshal(orderPlaced{ID: "1"})
		require.NoError(t, err)
		require.NoError(t, r.Publisher().Publish(r.Queue+name, msg))
	}

	retries := map[string]int{}
	for _, outcome := range r.Await(delivery.Parked, 3) {
		retries[outcome.Handler] = outcome.Retry
	}
	assert.Equal(t, map[string]int{"command": 1, "event": 2, "group": 3}, retries)
	assert.EqualValues(t, 2+3+4, calls.Load())
}

func TestAnOutputIsPublishedThoughTimeoutHasEndedItsContext(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Skip: true}}, middleware.Timeout(time.Minute))
	declare(t, r, r.Queue+"-out", nil)
	r.Router.AddHandler("relay", r.Queue, r.Subscriber(millpond.SubscriberConfig{}), r.Queue+"-out", r.Publisher(), message.PassthroughHandler)
	r.Run()
	r.Send(r.Queue, "job")
	r.AwaitDepth(r.Queue+"-out", 1)
}

type renaming struct {
	message.Subscriber
	prefix string
}

func (r renaming) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	return r.Subscriber.Subscribe(ctx, r.prefix+topic)
}

func TestAWrapperThatRenamesTheTopicKeepsThePolicy(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(10 * ms)})
		r.Router.AddConsumerHandler("handler", "orders", renaming{subscribe(r, config), r.Queue}, failOnce)
		r.Run()
		r.Send(r.Queue+"orders", "job")
		assert.Equal(t, 1, r.Await(delivery.Handled, 1)[0].Retry)
	})
}
