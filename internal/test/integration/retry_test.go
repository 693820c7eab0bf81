package integration

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

const ms = time.Millisecond

var errBoom = errors.New("boom")

func withSteps(delays ...time.Duration) millpond.Policy {
	return millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(delays...)}}
}

func TestNDelaysGiveNPlusOneCallsAndOneParkedMessage(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		delays := []time.Duration{100 * ms, 100 * ms, 100 * ms, 1200 * ms}
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(delays...)})
		var calls testpond.Calls
		r.Handle(1, func(msg *message.Message) error {
			n := calls.Add(msg)
			assert.Equal(t, n-1, retry.Count(msg.Context()))
			return fmt.Errorf("call %d: %w", n, errBoom)
		})
		r.Send(r.Queue, "order")

		outcome := r.Await(delivery.Parked, 1)[0]
		assert.ErrorIs(t, outcome.Err, retry.ErrExhausted)
		assert.ErrorIs(t, outcome.Err, errBoom)
		calls.AssertGaps(t, "order", delays...)
		parked := testenv.Take(t, r.URL, r.Queue+".dlq")
		assert.Equal(t, "order", string(parked.Body))
		assert.Equal(t, "call 5: boom", parked.Headers["reason_poisoned"])
		assert.Equal(t, "handler", parked.Headers["handler_poisoned"])
		assert.Equal(t, r.Queue, parked.Headers["topic_poisoned"])
		assert.Equal(t, "4", parked.Headers["millpond-retries"])
		require.NoError(t, r.Router.Close())
		r.AwaitDepth(r.Queue, 0)
		r.AwaitDepth(r.Queue+".dlq", 0)
	})
}

func TestHealthyMessagesOvertakeAWaitingRetry(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(time.Hour)})
		r.Handle(1, func(msg *message.Message) error {
			if string(msg.Payload) == "bad" {
				return errBoom
			}
			return nil
		})
		r.Send(r.Queue, "bad", "a", "b", "c")

		r.Await(delivery.Handled, 3)
		r.AwaitDepth(r.Queue+".retry.1h", 1)
	})
}

func TestOnlyTheFailingGroupOfAFanoutSeesTheRetry(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		group := func(name string) amqp.Config {
			group := amqp.NewDurablePubSubConfig(config.Connection.AmqpURI, amqp.GenerateQueueNameTopicNameWithSuffix(name))
			group.Queue.Arguments = config.Queue.Arguments
			return group
		}
		r := testpond.New(t, millpond.Config{AMQP: group("a"), Default: withSteps(50*ms, 50*ms)})
		var a, b testpond.Calls
		r.Router.AddConsumerHandler("b", r.Queue, r.Subscriber(millpond.SubscriberConfig{AMQP: group("b")}), func(msg *message.Message) error {
			b.Add(msg)
			return nil
		})
		r.Handle(1, func(msg *message.Message) error {
			if a.Add(msg) < 3 {
				return errBoom
			}
			return nil
		})
		r.Send(r.Queue, "event")
		r.Await(delivery.Handled, 2)

		a.AssertGaps(t, "event", 50*ms, 50*ms)
		require.NoError(t, r.Router.Close())
		assert.Len(t, b.Of("event"), 1)
		r.AwaitDepth(r.Queue+"_b", 0)
	})
}

func TestAfterSpendsARetryAndSnoozeDoesNot(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(time.Hour)})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		return []error{retry.Snooze(0), retry.Snooze(1230 * ms), retry.After(errBoom, 340*ms), retry.After(errBoom, ms)}[calls.Add(msg)-1]
	})
	r.Send(r.Queue, "job")

	assert.Equal(t, 1, r.Await(delivery.Parked, 1)[0].Retry)
	calls.AssertGaps(t, "job", 100*ms, 1230*ms, 340*ms)
}

func TestJitterSpreadsABurstOverABoundedSetOfQueues(t *testing.T) {
	t.Parallel()
	const burst, base = 1000, time.Second
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(base), Jitter: 2}}})
	var calls testpond.Calls
	r.Handle(250, func(msg *message.Message) error {
		if calls.Add(msg) == 1 {
			return errBoom
		}
		return nil
	})
	r.Send(r.Queue, numbered(burst)...)
	r.Await(delivery.Handled, burst)

	var quarters [4]int
	for _, outcome := range r.Outcomes(delivery.Retried) {
		calls.AssertGaps(t, string(outcome.Message.Payload), outcome.Delay)
		quarters[(outcome.Delay-base)/(base/2)]++
	}
	for _, n := range quarters {
		assert.InDelta(t, burst/4, n, 100)
	}
	var queues []struct{ Name string }
	testenv.Management(t, "GET", "/queues/"+testenv.VHost(r.URL), nil, &queues)
	assert.Less(t, len(queues), 40)
}

func TestPrioritiesWaitInTiersOfTheirOwn(t *testing.T) {
	t.Parallel()
	config := amqp.NewDurableQueueConfig(testenv.AMQPURL(t))
	config.Queue.Arguments = amqp091.Table{"x-max-priority": 20}
	r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(time.Hour)})
	r.Handle(1, func(*message.Message) error { return errBoom })
	ch := testenv.Channel(t, r.URL)
	for _, priority := range []uint8{0, 9} {
		require.NoError(t, ch.Publish("", r.Queue, false, false, amqp091.Publishing{Priority: priority}))
	}

	r.Await(delivery.Retried, 2)
	assert.Equal(t, uint8(9), testenv.Take(t, r.URL, r.Queue+".retry.1h.p9").Priority)
	assert.Equal(t, uint8(0), testenv.Take(t, r.URL, r.Queue+".retry.1h").Priority)
}
