package integration

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/topology"
)

func TestEachFormOfDelayIsHonouredAndSpentOnce(t *testing.T) {
	t.Parallel()
	name := testenv.Name(t)
	config := amqp.NewDurableTopicConfig(testenv.AMQPURL(t), name, name)
	config.Marshaler = amqp.DefaultMarshaler{PostprocessPublishing: func(p amqp091.Publishing) amqp091.Publishing {
		p.Expiration = "10" // must not cut the delay short
		return p
	}}
	r := testpond.New(t, millpond.Config{AMQP: config})
	var calls testpond.Calls
	r.Router.AddConsumerHandler("push", "push.*", r.Subscriber(millpond.SubscriberConfig{}), func(msg *message.Message) error {
		calls.Add(msg)
		received, _ := rabbitmq.Received(msg.Context())
		assert.Equal(t, []string{name, "push.ios", "10"}, []string{received.Exchange, received.RoutingKey, received.Expiration})
		assert.Empty(t, msg.Metadata)
		return nil
	})
	r.Run()

	start := time.Now()
	after := message.NewMessage("for", []byte("for"))
	delay.Message(after, delay.For(2010*ms))
	until := message.NewMessage("until", []byte("until"))
	delay.Message(until, delay.Until(start.Add(1550*ms)))
	inContext := message.NewMessageWithContext(delay.WithContext(context.Background(), delay.For(720*ms)), "context", []byte("context"))
	require.NoError(t, r.Publisher().Publish("push.ios", testpond.Delayed("year", 365*24*time.Hour), after, until, inContext, testpond.Delayed("least", ms)))

	r.Await(delivery.Handled, 4)
	for payload, wait := range map[string]time.Duration{"for": 2010 * ms, "until": 1550 * ms, "context": 720 * ms, "least": ms} {
		assert.GreaterOrEqual(t, calls.Of(payload)[0].Sub(start), wait, payload)
	}
	r.AwaitDepth("millpond.delay.7200h", 1)
}

func TestADelayedMessageArrivesWithNoPondRunning(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	require.NoError(t, r.Subscriber(millpond.SubscriberConfig{}).SubscribeInitialize(r.Queue))
	require.NoError(t, r.Publisher().Publish(r.Queue, testpond.Delayed("later", 2500*ms)))
	require.NoError(t, r.Close())

	assert.Equal(t, "later", string(testenv.Take(t, r.URL, r.Queue).Body))
}

func TestAnUndeliverableDelayedMessageIsHeldAndHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	r.Handle(8, func(*message.Message) error { return nil })
	var lost, good []*message.Message
	for range 100 { // more than the 32 that block a queue
		lost, good = append(lost, testpond.Delayed("lost", 50*ms)), append(good, testpond.Delayed("good", 50*ms))
	}
	require.NoError(t, r.Publisher().Publish(r.Queue+"-missing", lost...))
	require.NoError(t, r.Publisher().Publish(r.Queue, good...))

	r.Await(delivery.Handled, 100)
	exit := layout.Of(topology.Scheme{}).Exit(topology.Destination{RoutingKey: r.Queue + "-missing"}).Name
	awaitHeld(t, r, exit, 100)
}

func TestADelayedMessageWhoseExitIsDeletedFallsIntoTheCatchAll(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	require.NoError(t, r.Publisher().Publish(r.Queue, testpond.Delayed("warm", 10*ms)))
	require.NoError(t, r.Publisher().Publish(r.Queue, testpond.Delayed("stray", 6*time.Second)))
	_, err := testenv.Channel(t, r.URL).QueueDelete("millpond.delay.to-queue."+r.Queue, false, false, false)
	require.NoError(t, err)

	assert.Equal(t, "stray", string(testenv.Take(t, r.URL, "millpond.dlq").Body))
}

func TestADeletedRungIsDeclaredAgainAndNeverSkipped(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		calls.Add(msg)
		return nil
	})
	require.NoError(t, r.Publisher().Publish(r.Queue, testpond.Delayed("first", 900*ms)))
	r.Await(delivery.Handled, 1)
	_, err := testenv.Channel(t, r.URL).QueueDelete("millpond.delay.900ms", false, false, false)
	require.NoError(t, err)

	start := time.Now()
	require.NoError(t, r.Publisher().Publish(r.Queue, testpond.Delayed("second", 900*ms)))
	r.Await(delivery.Handled, 2)
	assert.GreaterOrEqual(t, calls.Of("second")[0].Sub(start), 900*ms)
}

func TestABadDelayOrDestinationIsAnError(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	junk := message.NewMessage("junk", nil)
	junk.Metadata.Set(delay.DelayedForKey, "soon")

	assert.ErrorContains(t, r.Publisher().Publish(r.Queue, testpond.Delayed("x", 400*24*time.Hour)), "the limit is a year")
	assert.ErrorContains(t, r.Publisher().Publish(r.Queue, junk), `"soon" is not a delay`)
	assert.ErrorContains(t, r.Publisher().Publish("", testpond.Delayed("x", time.Second)), "blank")
	assert.ErrorContains(t, r.Publisher().Publish(" ", testpond.Delayed("x", time.Second)), "blank")
	assert.ErrorContains(t, r.Publisher().Publish(strings.Repeat("q", 256), testpond.Delayed("x", time.Second)), "limit is 255")
}

// bindQueue declares a queue and an exchange, and binds them.
func bindQueue(t *testing.T, url, queue, exchange, kind, key string) {
	ch := testenv.Channel(t, url)
	require.NoError(t, ch.ExchangeDeclare(exchange, kind, true, false, false, false, nil))
	_, err := ch.QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, ch.QueueBind(queue, key, exchange, false, nil))
}

func manyDelayed(n int, payload string, d time.Duration) []*message.Message {
	messages := make([]*message.Message, n)
	for i := range messages {
		messages[i] = testpond.Delayed(payload, d)
	}
	return messages
}

// keyInTheSameLane returns another routing key that shares key's exit queue.
func keyInTheSameLane(key string) string {
	exit := func(key string) string {
		return layout.Of(topology.Scheme{}).Exit(topology.Destination{Exchange: "x", RoutingKey: key}).Name
	}
	for i := 0; ; i++ {
		if other := "unheard." + strconv.Itoa(i); exit(other) == exit(key) {
			return other
		}
	}
}

func lenientPublisher(t *testing.T, r *testpond.Service) message.Publisher {
	publisher, err := r.NewPublisher(millpond.PublisherConfig{AllowUnroutable: true})
	require.NoError(t, err)
	return publisher
}

func TestDelayedEventsThatMayBeUnroutableHoldUpNoOther(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableTopicConfig(testenv.AMQPURL(t), "events", "listener")})
	r.Router.AddConsumerHandler("listener", "heard", r.Subscriber(millpond.SubscriberConfig{}), func(msg *message.Message) error {
		received, _ := rabbitmq.Received(msg.Context())
		assert.Equal(t, []string{"events", "heard"}, []string{received.Exchange, received.RoutingKey})
		assert.Empty(t, msg.Metadata)
		return nil
	})
	r.Run()
	publisher := lenientPublisher(t, r)
	require.NoError(t, publisher.Publish(keyInTheSameLane("heard"), manyDelayed(3000, "unheard", 50*ms)...))
	require.NoError(t, publisher.Publish("heard", manyDelayed(200, "heard", 50*ms)...))

	assert.Len(t, r.Await(delivery.Handled, 200), 200)
	r.AwaitDepth("millpond.delay.discard", 0)
	r.AwaitDepth("millpond.dlq", 0)
}

func TestADelayedMessageThatMayBeUnroutableIsNotHeldForAMissingQueue(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	publisher := lenientPublisher(t, r)
	require.NoError(t, publisher.Publish(r.Queue, manyDelayed(100, "unheard", 50*ms)...))
	r.AwaitDepth("millpond.delay.50ms", 0)

	declare(t, r, r.Queue, nil)
	require.NoError(t, publisher.Publish(r.Queue, testpond.Delayed("heard", 110*ms)))
	for arrived := ""; arrived != "heard"; { // behind 32 held messages it would take three minutes
		d := testenv.Take(t, r.URL, r.Queue)
		assert.NotContains(t, d.Headers, "BCC")
		arrived = string(d.Body)
	}
}

func TestADelayedEventThatMayBeUnroutableIsStillHeldForAFullQueue(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurablePubSubConfig(testenv.AMQPURL(t), nil)})
	declare(t, r, r.Queue, amqp091.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	require.NoError(t, testenv.Channel(t, r.URL).QueueBind(r.Queue, "", "amq.fanout", false, nil))
	require.NoError(t, lenientPublisher(t, r).Publish("amq.fanout", manyDelayed(3, "precious", 10*ms)...))

	awaitHeld(t, r, layout.Of(topology.Scheme{}).Exit(topology.Destination{Exchange: "amq.fanout", AllowUnroutable: true}).Name, 3)
}

func TestADelayedEventThatMayBeUnroutableFindsAnExchangeThatWasDeclaredAnew(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurablePubSubConfig(testenv.AMQPURL(t), nil)})
	require.NoError(t, lenientPublisher(t, r).Publish("events", testpond.Delayed("later", 8*time.Second)))
	require.NoError(t, r.Close())
	require.NoError(t, testenv.Channel(t, r.URL).ExchangeDelete("events", false, false))
	bindQueue(t, r.URL, r.Queue, "events", amqp091.ExchangeFanout, "")

	assert.Equal(t, "later", string(testenv.Take(t, r.URL, r.Queue).Body))
}
