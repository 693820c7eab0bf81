package behaviour

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/rabbitmq"
)

func TestBadSettingsAreRefused(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		config := newConfig()
		config.Scheme.DLQName = "dead"
		_, err := open(t, config)
		assert.ErrorContains(t, err, `millpond: Scheme.DLQName is "dead"`)
		config = newConfig()
		config.Default.Timeout = 30
		_, err = open(t, config)
		assert.ErrorContains(t, err, "Timeout is 30ns")

		s := newService(t, open, millpond.Policy{})
		for want, config := range map[string]millpond.SubscriberConfig{
			"Concurrency is -5": {Concurrency: -5}, "Prefetch is 70000": {Prefetch: 70_000}, "DrainTimeout is -1s": {DrainTimeout: -time.Second},
		} {
			_, err := s.NewSubscriber(config)
			assert.ErrorContains(t, err, want)
		}
		_, err = s.NewPublisher(millpond.PublisherConfig{Timeout: -time.Second})
		assert.ErrorContains(t, err, "Timeout is -1s")
		_, err = s.subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), " ")
		assert.ErrorContains(t, err, "is blank")

		subscriber := s.subscriber(millpond.SubscriberConfig{})
		assert.True(t, subscriber.IsConnected())
		require.NoError(t, s.Close())
		assert.False(t, subscriber.IsConnected())
		assert.Error(t, s.Health().Ready())
		_, err = subscriber.Subscribe(t.Context(), "in")
		assert.ErrorIs(t, err, rabbitmq.ErrClosed)
	})
}

func TestADirectPublishThatNoQueueTakesFailsUnlessItMayBeParked(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s, msg := newService(t, open, millpond.Policy{}), message.NewMessage("1", nil)
		err := s.Publisher().Publish("nowhere", msg)
		assert.ErrorIs(t, err, rabbitmq.ErrUnroutable)
		failure, ok := errors.AsType[*rabbitmq.PublishError](err)
		require.True(t, ok)
		assert.Same(t, msg, failure.Failed[0].Message)

		parking, err := s.NewPublisher(millpond.PublisherConfig{ParkUndeliverable: true})
		require.NoError(t, err)
		require.NoError(t, parking.Publish("nowhere", msg))
		assert.ErrorContains(t, s.await(delivery.OutputParked, 1)[0].Err, `topic "nowhere"`)
	})
}

func TestARejectedMessageHasThePoisonKeys(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		policy := steps()
		policy.Poison.Action = poison.Reject
		s := newService(t, open, policy, func(config *amqp.Config) {
			config.Queue.Arguments["x-dead-letter-exchange"], config.Queue.Arguments["x-dead-letter-routing-key"] = "", "errors"
		})
		rejected, err := s.subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), "errors")
		require.NoError(t, err)
		s.handle(millpond.SubscriberConfig{}, func(*message.Message) error { return errBoom })
		s.send("job")

		msg := <-rejected
		msg.Ack()
		assert.Equal(t, "boom", msg.Metadata[middleware.ReasonForPoisonedKey])
		assert.Equal(t, "handler", msg.Metadata[middleware.PoisonedHandlerKey])
	})
}

func TestACallThatIgnoresItsTimeoutShowsAsStuck(t *testing.T) {
	eachTransport(t, func(t *testing.T, open transport) {
		s, b := newService(t, open, millpond.Policy{Timeout: 10 * ms}), newBlocker()
		s.handle(millpond.SubscriberConfig{DrainTimeout: 100 * ms}, b.handle)
		assert.NoError(t, errors.Join(s.Health().Ready(), s.Health().Live()))
		s.send("slow")
		s.awaitStates(health.Stuck)
		assert.ErrorContains(t, s.Health().Live(), `handler "handler" on queue "in" is stuck since`)
		close(b.release)
		s.awaitStates(health.Consuming)
	})
}
