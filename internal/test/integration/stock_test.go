package integration

import (
	"bytes"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
)

type subscribeFunc func(*testpond.Service, amqp.Config) message.Subscriber

// eachSubscriber runs test in parallel on the pond's subscriber and on an adapted stock one.
func eachSubscriber(t *testing.T, test func(*testing.T, subscribeFunc)) {
	t.Parallel()
	t.Run("ours", func(t *testing.T) {
		t.Parallel()
		test(t, func(r *testpond.Service, config amqp.Config) message.Subscriber {
			return r.Subscriber(millpond.SubscriberConfig{AMQP: config})
		})
	})
	t.Run("stock", func(t *testing.T) {
		t.Parallel()
		test(t, func(r *testpond.Service, config amqp.Config) message.Subscriber {
			config, err := r.Adapt(config)
			require.NoError(t, err)
			subscriber, err := amqp.NewSubscriber(config, watermill.NopLogger{})
			require.NoError(t, err)
			return subscriber
		})
	})
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (b *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }

func TestAdaptRefusesWhatWouldLoseMessages(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	config := testpond.QueueConfig(r.URL, "quorum")
	config.Consume.NoRequeueOnNack = true
	_, err := r.Adapt(config)
	assert.ErrorContains(t, err, "NoRequeueOnNack")

	config = testpond.QueueConfig(r.URL, "classic")
	config.Queue.GenerateName = func(string) string { return testenv.Name(t) }
	config, err = r.Adapt(config)
	require.NoError(t, err)
	subscriber, err := amqp.NewSubscriber(config, watermill.NopLogger{})
	require.NoError(t, err)
	defer subscriber.Close()
	require.NoError(t, subscriber.SubscribeInitialize("orders"))
	assert.ErrorContains(t, subscriber.SubscribeInitialize("orders"), "has two queues")
}

func TestAnUnadaptedStockSubscriberKeepsItsMessageAndLogsTheFix(t *testing.T) {
	t.Parallel()
	var logs logBuffer
	r := testpond.New(t, millpond.Config{Logger: logs.logger(), Default: withSteps(10 * ms)})
	subscriber, err := amqp.NewSubscriber(testpond.QueueConfig(r.URL, "quorum"), watermill.NopLogger{})
	require.NoError(t, err)
	r.Router.AddConsumerHandler("handler", r.Queue, subscriber, failAlways)
	r.Run()
	r.Send(r.Queue, "job")

	assert.Equal(t, "job", string(testenv.Take(t, r.URL, "millpond.dlq").Body))
	assert.Contains(t, logs.String(), "pond.Adapt(config)")
	assert.Equal(t, -1, testenv.Depth(t, r.URL, r.Queue+".retry.10ms"))
}

func TestHandlersOnOtherPubSubsAreLeftAlone(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	local := gochannel.NewGoChannel(gochannel.Config{PreserveContext: true}, watermill.NopLogger{})
	var calls atomic.Int32
	r.Router.AddConsumerHandler("local", r.Queue, local, func(*message.Message) error {
		if calls.Add(1) < 3 {
			return errBoom
		}
		return nil
	})
	r.Handle(1, func(msg *message.Message) error { return local.Publish(r.Queue, msg.CopyWithContext()) })
	r.Send(r.Queue, "job")

	require.Eventually(t, func() bool { return calls.Load() == 3 }, testpond.Patience, testpond.Tick)
	assert.Len(t, r.Await(delivery.Handled, 1), 1)
	assert.Empty(t, r.Outcomes(delivery.Retried))
}

func TestClosingThePondBeforeAStockSubscriberLosesNothing(t *testing.T) {
	t.Parallel()
	config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
	r := testpond.New(t, millpond.Config{AMQP: config, Default: givingUp(poison.Discard)})
	adapted, err := r.Adapt(config)
	require.NoError(t, err)
	subscriber, err := amqp.NewSubscriber(adapted, watermill.NopLogger{})
	require.NoError(t, err)
	r.Router.AddConsumerHandler("handler", r.Queue, subscriber, failAlways)
	r.Run()
	require.NoError(t, r.Close())
	sendRaw(t, r, typedMessage())

	r.Await(delivery.Interrupted, 1)
	require.NoError(t, r.Router.Close())
	r.AwaitDepth(r.Queue, 1)
	assert.Len(t, r.Outcomes(delivery.Interrupted), 1)
}
