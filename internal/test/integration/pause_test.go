package integration

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

func operator(t *testing.T, url string) *deadletter.Client {
	client, err := deadletter.Open(deadletter.Config{URL: url})
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// instance handles queue, with our subscriber or the stock one.
func instance(t *testing.T, config amqp.Config, queue string, stock bool) *testpond.Service {
	r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps()})
	r.Queue = queue
	sub := r.Subscriber(millpond.SubscriberConfig{})
	if stock {
		sub = stockSubscriber(t, r, config)
	}
	r.Router.AddConsumerHandler("handler", queue, sub, func(*message.Message) error { return nil })
	r.Run()
	return r
}

func isPaused(r *testpond.Service) bool {
	return slices.ContainsFunc(r.Health().Subscriptions, func(s health.Subscription) bool {
		return s.State == health.Paused && errors.Is(s.Err, health.ErrQueuePaused)
	})
}

func handledBy(fleet ...*testpond.Service) (payloads []string) {
	for _, r := range fleet {
		for _, outcome := range r.Outcomes(delivery.Handled) {
			payloads = append(payloads, string(outcome.Message.Payload))
		}
	}
	return payloads
}

func TestAPauseHoldsForRunningAndNewInstances(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		fleet := []*testpond.Service{instance(t, config, "q", false), instance(t, config, "q", true)}
		other, client := instance(t, config, "other", false), operator(t, config.Connection.AmqpURI)
		statusSays := func() []bool {
			status, err := client.Status(t.Context(), "q", "other")
			require.NoError(t, err)
			return []bool{status.Queues[0].Paused, status.Queues[1].Paused}
		}
		require.Equal(t, []bool{false, false}, statusSays())

		require.NoError(t, client.Pause(t.Context(), "q"))
		for _, r := range fleet {
			require.ErrorIs(t, r.Await(delivery.Paused, 1)[0].Err, health.ErrQueuePaused)
		}
		other.Send("q", numbered(20)...)
		fleet = append(fleet, instance(t, config, "q", false), instance(t, config, "q", true))
		other.Send("other", "job")
		other.Await(delivery.Handled, 1)
		require.NoError(t, client.Pause(t.Context(), "q"), "again")
		require.Equal(t, []bool{true, false}, statusSays())
		for _, r := range fleet {
			require.True(t, isPaused(r))
			require.NoError(t, r.Health().Ready())
		}
		require.Empty(t, handledBy(fleet...))
		require.NoError(t, fleet[1].Router.Close(), "a paused stock subscriber closes")

		require.NoError(t, client.Resume(t.Context(), "q"))
		require.Equal(t, []bool{false, false}, statusSays())
		require.Eventually(t, func() bool { return len(handledBy(fleet...)) >= 20 }, testpond.Patience, testpond.Tick)
		require.ElementsMatch(t, numbered(20), handledBy(fleet...))
		for _, r := range fleet {
			require.Len(t, r.Await(delivery.Resumed, 1), 1)
			require.Len(t, r.Outcomes(delivery.Paused), 1)
			require.False(t, isPaused(r))
		}
		require.Empty(t, other.Outcomes(delivery.Paused))
	})
}

func TestAPauseReachesALoginThatMayNotDeclareAndHasNoCounter(t *testing.T) {
	t.Parallel()
	admin := testenv.AMQPURL(t)
	conn, err := amqp091.Dial(admin)
	require.NoError(t, err)
	defer conn.Close()
	var scheme topology.Scheme
	plan := scheme.Plan("q", nil)
	plan.Queues[slices.IndexFunc(plan.Queues, func(q topology.Queue) bool { return q.Name == scheme.PauseCounter().Name })] = topology.Queue{Name: "q"}
	require.NoError(t, topology.Declare(conn, plan))
	r := instance(t, amqp.NewDurableQueueConfig(newLogin(t, admin, testenv.Name(t), "^$")), "q", false)
	r.Send("q", "job")
	r.Await(delivery.Handled, 1)

	require.NoError(t, operator(t, admin).Pause(t.Context(), "q"))
	r.Await(delivery.Paused, 1)
}

func TestAQueueThatGoesWithItsConsumerCostsNothingAndCannotBePaused(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	config := amqp.NewDurableQueueConfig(url)
	config.Queue.AutoDelete = true
	instance(t, config, "auto", false)
	config.Queue.Exclusive = true
	instance(t, config, "own", false)
	require.ElementsMatch(t, []string{"auto", "own"}, namesOf(t, url, "queues"))

	client := operator(t, url)
	require.ErrorContains(t, client.Pause(t.Context(), "auto"), "would not stop")
	require.ErrorContains(t, client.Pause(t.Context(), "own"), "exclusive")
	require.ErrorIs(t, client.Pause(t.Context(), "misspelt"), topology.ErrMissing)
	require.ErrorIs(t, client.Resume(t.Context(), "misspelt"), topology.ErrMissing)
}

// testPauseThroughFaults needs a broker of its own. It has no stock subscriber, whose reconnecting has data races.
func testPauseThroughFaults(t *testing.T, broker *testenv.RabbitMQ) {
	config, queue, client := testpond.QueueConfig(broker.URL(), "quorum"), testenv.Name(t), operator(t, broker.URL())
	fleet := []*testpond.Service{instance(t, config, queue, false)}
	require.NoError(t, client.Pause(t.Context(), queue))
	fleet[0].Await(delivery.Paused, 1)
	fleet[0].Send(queue, "job")
	broker.Kill()
	broker.Start()
	fleet[0].AwaitDepth(queue+".dlq", 0)

	marker := "'%2F_" + topology.Scheme{}.PauseMarker(queue).Name + "'"
	broker.Ctl("eval", "sys:suspend("+marker+").") // like a quorum queue with no leader
	late := instance(t, config, queue, false)
	fleet = append(fleet, late)
	require.Equal(t, health.Paused, late.Health().Subscriptions[0].State)
	messages, err := late.Subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), queue+"-other")
	require.NoError(t, err)
	late.Send(queue+"-other", "flows")
	(<-messages).Ack()
	broker.Ctl("eval", "sys:resume("+marker+").")
	late.Await(delivery.Paused, 1)

	broker.Ctl("set_vm_memory_high_watermark", "absolute", "1MB")
	defer broker.Ctl("set_vm_memory_high_watermark", "0.6")
	require.Eventually(t, func() bool { return strings.Contains(broker.Ctl("list_connections", "state"), "block") }, testpond.Patience, testpond.Tick)
	require.Empty(t, handledBy(fleet...))
	require.NoError(t, client.Resume(t.Context(), queue))
	require.Eventually(t, func() bool { return len(handledBy(fleet...)) > 0 }, testpond.Patience, testpond.Tick)
	fleet[0].Await(delivery.Resumed, 1)
	require.NoError(t, client.Pause(t.Context(), queue))
	fleet[0].Await(delivery.Paused, 2)
	require.Len(t, handledBy(fleet...), 1)
}
