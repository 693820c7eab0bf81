package main

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/topology"
)

// heldVHost is a vhost with a pond that publishes to the topic exchange "events".
type heldVHost struct {
	*testpond.Service
	shell
	ch *amqp091.Channel
}

func newHeldVHost(t *testing.T) heldVHost {
	t.Parallel()
	url := testenv.AMQPURL(t)
	config := amqp.NewDurableTopicConfig(url, "events", "unused")
	config.Exchange.Durable = true
	return heldVHost{
		Service: testpond.New(t, millpond.Config{AMQP: config}),
		shell:   shell{t: t, flags: []string{"--url", url, "--management-url", testenv.ManagementURL(t)}},
		ch:      testenv.Channel(t, url),
	}
}

func (v heldVHost) publishDelayed(publisher message.Publisher, topic string, n int) {
	batch := make([]*message.Message, n)
	for i := range batch {
		batch[i] = testpond.Delayed(topic, 10*time.Millisecond)
	}
	require.NoError(v.t, publisher.Publish(topic, batch...))
}

func (v heldVHost) awaitHeld(to topology.Destination, n int) {
	t := v.t
	require.Eventually(t, func() bool {
		var exit struct {
			Held int `json:"messages_dlx"`
		}
		testenv.Management(t, "GET", "queues/"+testenv.VHost(v.URL)+"/"+layout.Of(topology.Scheme{}).Exit(to).Name, nil, &exit)
		return exit.Held == n
	}, testpond.Patience, 250*time.Millisecond)
}

func (v heldVHost) listen(queue, exchange, key string) {
	t := v.t
	_, err := v.ch.QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, v.ch.ExchangeDeclare(exchange, amqp091.ExchangeTopic, true, false, false, false, nil))
	require.NoError(t, v.ch.QueueBind(queue, key, exchange, false, nil))
}

func (v heldVHost) names(kind string) (names []string) {
	var listed []struct{ Name string }
	testenv.Management(v.t, "GET", kind+"/"+testenv.VHost(v.URL), nil, &listed)
	for _, one := range listed {
		names = append(names, one.Name)
	}
	return names
}

func TestParkHeldFreesOtherKeysAndAReplayDeliversTheRest(t *testing.T) {
	v := newHeldVHost(t)
	const unheard, heard = "plumless", "buckeroo" // equal in CRC-32, so they share an exit
	v.listen("early", "events", heard)
	// The exchange's own alternate has no binding either, and must stay in place.
	require.NoError(t, v.ch.ExchangeDeclare("spare", amqp091.ExchangeFanout, true, false, false, false, nil))
	testenv.Management(t, "PUT", "policies/"+testenv.VHost(v.URL)+"/own", map[string]any{"pattern": "^events$", "definition": map[string]any{"alternate-exchange": "spare"}}, nil)
	v.publishDelayed(v.Publisher(), unheard, 300)
	v.publishDelayed(v.Publisher(), heard, 20)
	v.awaitHeld(topology.Destination{Exchange: "events", RoutingKey: heard}, 320)
	assert.Regexp(t, `to-exchange\.events\.\d+ +320`, v.expect(0, "park-held", "--dry-run"))
	v.expect(exitUsage, "park-held")

	done := make(chan string)
	go func() {
		defer close(done)
		done <- v.expect(0, "park-held", "--yes")
	}()
	var out string
	for running := true; running; {
		select {
		case out = <-done:
			running = false
		case <-time.After(testpond.Tick):
			assert.ErrorIs(t, v.Publisher().Publish(unheard, message.NewMessage("live", nil)), rabbitmq.ErrUnroutable)
		}
	}
	assert.Contains(t, out, "300 messages parked")
	v.AwaitDepth("early", 20)
	assert.Equal(t, []string{"own"}, v.names("policies"))
	left := map[string]any{"pattern": "^events$", "definition": map[string]any{"alternate-exchange": "millpond.delay.held"}}
	testenv.Management(t, "PUT", "policies/"+testenv.VHost(v.URL)+"/millpond.delay.held.by-a-killed-run", left, nil)
	assert.Equal(t, "No delayed message is held.\n", v.expect(0, "park-held"))
	assert.Equal(t, []string{"own"}, v.names("policies"))

	assert.Contains(t, v.expect(0, "dlq", "summary", "millpond"), "no queue took it")
	v.listen("late", "events", unheard)
	assert.Contains(t, v.expect(0, "dlq", "replay", "millpond", "--all", "--yes"), "300 messages replayed")
	v.AwaitDepth("late", 300)
}

func TestParkHeldTakesWhatIsBoundForAMissingQueueOrExchange(t *testing.T) {
	v := newHeldVHost(t)
	toQueues, err := v.NewPublisher(millpond.PublisherConfig{AMQP: amqp.NewDurableQueueConfig("")})
	require.NoError(t, err)
	v.publishDelayed(toQueues, "orders", 100)
	v.publishDelayed(v.Publisher(), "key", 50)
	require.NoError(t, v.ch.ExchangeDelete("events", false, false))
	v.awaitHeld(topology.Destination{RoutingKey: "orders"}, 100)
	v.awaitHeld(topology.Destination{Exchange: "events", RoutingKey: "key"}, 50)

	assert.Contains(t, v.expect(0, "park-held", "--yes"), "150 messages parked")
	assert.NotContains(t, v.names("queues"), "orders")
	assert.NotContains(t, v.names("exchanges"), "events")
	assert.Empty(t, v.names("policies"))

	v.listen("orders", "events", "nothing")
	v.listen("late", "events", "key")
	assert.Contains(t, v.expect(0, "dlq", "replay", "millpond", "--all", "--yes"), "150 messages replayed")
	v.AwaitDepth("orders", 100)
	v.AwaitDepth("late", 50)
}

func TestParkHeldLeavesWhatAFullQueueRefusesAndSaysSo(t *testing.T) {
	v := newHeldVHost(t)
	_, err := v.ch.QueueDeclare("full", true, false, false, false, amqp091.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	require.NoError(t, err)
	toQueues, err := v.NewPublisher(millpond.PublisherConfig{AMQP: amqp.NewDurableQueueConfig("")})
	require.NoError(t, err)
	v.publishDelayed(toQueues, "full", 3)
	v.awaitHeld(topology.Destination{RoutingKey: "full"}, 3)

	assert.Contains(t, v.expect(exitFailed, "park-held", "--yes"), "3 are still held")
	assert.Contains(t, v.names("queues"), "full")
	assert.Empty(t, v.names("policies"))
}
