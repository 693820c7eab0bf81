package integration

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func testOutage(t *testing.T, config amqp.Config, backlog int, subscribe subscribeFunc) {
	policy := withSteps(10 * ms)
	policy.Brake = brake.Config{Failures: 5, Probe: 20 * ms, MaxProbe: 80 * ms}
	r := testpond.New(t, millpond.Config{AMQP: config, Default: policy})
	declare(t, r, r.Queue, config.Queue.Arguments)
	r.Send(r.Queue, numbered(backlog)...)
	var up atomic.Bool
	var failures atomic.Int32
	r.Router.AddConsumerHandler("handler", r.Queue, subscribe(r, config), func(*message.Message) error {
		if up.Load() {
			return nil
		}
		failures.Add(1)
		return errBoom
	})
	r.Run()

	paused := r.Await(delivery.Paused, 1)[0]
	assert.Equal(t, []any{"handler", r.Queue, errBoom}, []any{paused.Handler, paused.Queue, paused.Err})
	tripped := failures.Load()
	require.Eventually(t, func() bool { return failures.Load() > tripped+16 }, testpond.Patience, testpond.Tick, "probes")
	assert.Greater(t, testenv.Depth(t, r.URL, r.Queue), backlog/2, "the backlog stays in its queue")
	up.Store(true)

	r.Await(delivery.Handled, backlog)
	assert.Len(t, r.Outcomes(delivery.Resumed), 1)
	assert.Len(t, r.Outcomes(delivery.Retried), 4)
	assert.Empty(t, r.Outcomes(delivery.Parked))
}

func TestAnOutageSpendsAlmostNoRetriesOfABacklog(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		testOutage(t, config, 2000, func(r *testpond.Service, _ amqp.Config) message.Subscriber {
			return r.Subscriber(millpond.SubscriberConfig{Concurrency: 8})
		})
	})
}

func TestTheBrakeWorksOnSerialSubscribers(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		testOutage(t, testpond.QueueConfig(testenv.AMQPURL(t), "classic"), 200, subscribe)
	})
}

func TestPauseCancelsTheConsumerUntilResume(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	r.Router.AddPlugin(r.Plugin)
	assert.NoError(t, r.Pause("handler"), "before the first delivery")
	r.Handle(4, func(*message.Message) error { return nil })
	assert.ErrorContains(t, r.Pause("other"), `it has ["handler"]`)
	r.Send(r.Queue, numbered(50)...)

	ch := testenv.Channel(t, r.URL)
	require.Eventually(t, func() bool {
		queue, err := ch.QueueDeclarePassive(r.Queue, true, false, false, false, nil)
		return err == nil && queue.Consumers == 0 && queue.Messages == 50
	}, testpond.Patience, 5*testpond.Tick)
	assert.Empty(t, r.Outcomes(delivery.Handled))

	require.NoError(t, r.Resume("handler"))
	r.Await(delivery.Handled, 50)
	assert.Len(t, r.Outcomes(delivery.Paused), 1)
	assert.Len(t, r.Outcomes(delivery.Resumed), 1)
}

func TestPausingAndResumingUnderLoadLosesNothing(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		const total = 2000
		r := testpond.New(t, millpond.Config{AMQP: config})
		var calls testpond.Calls
		r.Handle(16, func(msg *message.Message) error {
			if calls.Add(msg); len(msg.Payload) > 2 && string(msg.Payload[1:]) == "00" {
				assert.NoError(t, r.Pause("handler"))
				time.AfterFunc(5*ms, func() { assert.NoError(t, r.Resume("handler")) })
			}
			return nil
		})
		r.Send(r.Queue, numbered(total)...)

		r.Await(delivery.Handled, total)
		for _, payload := range numbered(total) {
			require.Len(t, calls.Of(payload), 1, payload)
		}
	})
}
