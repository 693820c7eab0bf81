package integration

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
)

func stockSubscriber(t *testing.T, r *testpond.Service, config amqp.Config) *amqp.Subscriber {
	config, err := r.Adapt(config)
	require.NoError(t, err)
	subscriber, err := amqp.NewSubscriber(config, watermill.NopLogger{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = subscriber.Close() })
	return subscriber
}

func subscribeStock(t *testing.T, r *testpond.Service) error {
	_, err := stockSubscriber(t, r, amqp.NewDurableQueueConfig(r.URL)).Subscribe(t.Context(), r.Queue)
	return err
}

func TestALoginThatCannotSendCopiesIsRefusedAtSubscription(t *testing.T) {
	t.Parallel()
	login := loginWith(t, testenv.AMQPURL(t), testenv.Name(t), permissions{Configure: ".*", Write: "^t", Read: ".*"})
	r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableQueueConfig(login)})

	_, ours := r.Subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), r.Queue)
	for _, err := range []error{ours, subscribeStock(t, r)} {
		assert.ErrorIs(t, err, rabbitmq.ErrPermission)
		assert.ErrorContains(t, err, `add amq\.default to its write pattern`)
	}
}

func TestAPublisherNeedsNoAccessToTheDefaultExchange(t *testing.T) {
	t.Parallel()
	admin := testenv.AMQPURL(t)
	const own = `^(events|millpond\..*)$`
	config := amqp.NewDurablePubSubConfig(loginWith(t, admin, testenv.Name(t), permissions{own, own, own}), nil)
	r := testpond.New(t, millpond.Config{AMQP: config})
	bindQueue(t, admin, r.Queue, "events", amqp091.ExchangeFanout, "")

	require.NoError(t, r.Publisher().Publish("events", message.NewMessage("now", []byte("now")), testpond.Delayed("later", 10*ms)))
	assert.Equal(t, "now", string(testenv.Take(t, admin, r.Queue).Body))
	assert.Equal(t, "later", string(testenv.Take(t, admin, r.Queue).Body))
}

func TestTheDocumentedPermissionPatternCoversEverything(t *testing.T) {
	t.Parallel()
	admin := testenv.AMQPURL(t)
	const pattern = `^(amq\.default|millpond\..*|orders(\..*)?)$`
	login := loginWith(t, admin, testenv.Name(t), permissions{pattern, pattern, pattern})
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(login, "quorum"), Default: withSteps(10*ms, time.Hour)})
	r.Queue = "orders"
	r.Handle(1, func(msg *message.Message) error {
		return []error{errBoom, retry.After(errBoom, 20*ms), errBoom}[retry.Count(msg.Context())]
	})
	lenient, err := r.NewPublisher(millpond.PublisherConfig{AllowUnroutable: true})
	require.NoError(t, err)
	require.NoError(t, lenient.Publish("orders", testpond.Delayed("job", 10*ms)))
	assert.Equal(t, "job", string(testenv.Take(t, admin, "orders.dlq").Body))

	// From 4.2.7 and 4.3.1, even to look for a name takes a permission on it.
	names := append(namesOf(t, admin, "queues"), namesOf(t, admin, "exchanges")...)
	assert.Contains(t, names, "millpond.delay.10ms.aged")
	for _, name := range names {
		assert.Regexp(t, `^$|^amq\.|`+pattern, name)
	}
}
