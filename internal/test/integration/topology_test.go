package integration

import (
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/topology"
)

func numbered(n int) []string {
	payloads := make([]string, n)
	for i := range payloads {
		payloads[i] = strconv.Itoa(i)
	}
	return payloads
}

func deleteQueue(t *testing.T, r *testpond.Service, queue string) {
	t.Helper()
	_, err := testenv.Channel(t, r.URL).QueueDelete(queue, false, false, false)
	require.NoError(t, err)
}

func failOnce(msg *message.Message) error {
	if retry.Count(msg.Context()) == 0 {
		return errBoom
	}
	return nil
}

func TestMessagesThatWaitUnderAnOldPolicyReturnToTheNewOne(t *testing.T) {
	t.Parallel()
	old := testpond.New(t, millpond.Config{Default: withSteps(10*ms, 4*time.Second, time.Hour)})
	old.Handle(10, failAlways)
	old.Send(old.Queue, numbered(10)...)
	old.Await(delivery.Retried, 20)
	require.NoError(t, old.Close())

	shorter := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(old.URL, "quorum"), Default: withSteps(time.Minute)})
	shorter.Queue = old.Queue
	shorter.Handle(10, failAlways)
	shorter.AwaitDepth(old.Queue+".dlq", 10)
	assert.Empty(t, shorter.Outcomes(delivery.Retried))
}

func TestADeletedQueuesRetriesAreKeptAndDelayNoOther(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(8 * time.Second)})
	a := r.Router.AddConsumerHandler("a", r.Queue+"-a", r.Subscriber(millpond.SubscriberConfig{Concurrency: 100}), failAlways)
	r.Handle(10, failOnce)
	r.Send(r.Queue+"-a", numbered(100)...)
	r.Await(delivery.Retried, 100)
	a.Stop()
	<-a.Stopped()
	deleteQueue(t, r, r.Queue+"-a")

	r.Send(r.Queue, numbered(100)...)
	r.Await(delivery.Handled, 100) // a blocked tier would take three minutes
	awaitHeld(t, r, r.Queue+"-a.retry.8s", 100)
}

// awaitHeld waits for a count that includes the messages a queue cannot dead-letter, which AMQP does not show.
func awaitHeld(t *testing.T, r *testpond.Service, name string, n int) {
	t.Helper()
	require.Eventually(t, func() bool {
		var queue struct{ Messages int }
		testenv.Management(t, "GET", "/queues/"+testenv.VHost(r.URL)+"/"+name, nil, &queue)
		return queue.Messages == n
	}, testpond.Patience, 250*ms)
}

func TestADeletedTierDLQOrWorkQueueIsDeclaredAgain(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(10 * ms)})
		r.Handle(4, failAlways)
		r.Send(r.Queue, "warm")
		r.Await(delivery.Retried, 1) // which can be reported last, once the tier has aged
		r.Await(delivery.Parked, 1)

		deleteQueue(t, r, r.Queue+".retry.10ms")
		deleteQueue(t, r, r.Queue+".dlq")
		r.Send(r.Queue, numbered(4)...)
		r.AwaitDepth(r.Queue+".dlq", 4)

		deleteQueue(t, r, r.Queue)
		require.Eventually(t, func() bool { // refused while the queue is missing or starting
			return r.Publisher().Publish(r.Queue, message.NewMessage("after", nil)) == nil
		}, testpond.Patience, testpond.Tick)
		r.AwaitDepth(r.Queue+".dlq", 5)
	})
}

func TestAQueueWithOtherArgumentsIsNamedAndLeftAlone(t *testing.T) {
	t.Parallel()
	var scheme topology.Scheme
	for wantTTL, queueOf := range map[string]func(string) topology.Queue{
		`"300000"`: func(name string) topology.Queue { return scheme.Tier(name, 5*time.Minute, 0) },
		"none": func(name string) topology.Queue {
			return topology.Queue{Name: name, Arguments: amqp091.Table{"x-queue-type": "quorum"}}
		},
	} {
		r := testpond.New(t, millpond.Config{Default: withSteps(5 * time.Minute)})
		queue := queueOf(r.Queue)
		queue.Arguments["x-message-ttl"] = 60000
		declare(t, r, queue.Name, queue.Arguments)
		want := topology.DriftError{Queue: queue.Name, Argument: "x-message-ttl", Want: wantTTL, Got: `"60000"`}
		r.Send(want.Queue, "precious")

		_, err := r.Subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), r.Queue)
		var drift *topology.DriftError
		require.ErrorAs(t, err, &drift)
		assert.Equal(t, want, *drift)
		assert.ErrorIs(t, err, topology.ErrDrift)
		assert.ErrorContains(t, err, "delete it yourself")
		r.AwaitDepth(want.Queue, 1)
	}
}

func TestLongNamesAndACustomSchemeWork(t *testing.T) {
	t.Parallel()
	scheme := topology.Scheme{TierName: "wait.{delay}.{queue}", DLQName: "{queue}_error"}
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(testenv.AMQPURL(t), "classic"), Scheme: scheme, Default: withSteps(10*ms, time.Hour)})
	r.Queue += strings.Repeat("é", (queuespec.MaxName-len(r.Queue))/2)
	r.Handle(1, func(msg *message.Message) error {
		return []error{errBoom, retry.After(errBoom, 20*ms), errBoom}[retry.Count(msg.Context())]
	})
	r.Send(r.Queue, "job")

	r.Await(delivery.Parked, 1)
	r.AwaitDepth(scheme.DLQ(r.Queue).Name, 1)
}

func TestExclusiveAndAutoDeleteQueuesLeaveNoTiersBehind(t *testing.T) {
	t.Parallel()
	for name, queue := range map[string]amqp.QueueConfig{"exclusive": {Exclusive: true}, "auto-delete": {Durable: true, AutoDelete: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config := amqp.NewDurableQueueConfig(testenv.AMQPURL(t))
			queue.GenerateName = config.Queue.GenerateName
			config.Queue = queue
			r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(10*ms, time.Hour)})
			r.Handle(1, func(msg *message.Message) error {
				return []error{errBoom, retry.After(errBoom, 123*ms), nil}[retry.Count(msg.Context())]
			})
			r.Send(r.Queue, "job")
			r.Await(delivery.Handled, 1)
			require.NoError(t, r.Close())

			for _, suffix := range []string{".retry.10ms", ".retry.130ms", ".retry.1h", ".dlq", ".suspects"} {
				assert.Equal(t, -1, testenv.Depth(t, r.URL, r.Queue+suffix), suffix)
			}
		})
	}
}

// Before 4.2, a message that reaches a quorum queue while it is starting misses the queue's
// TTL, and blocks it for good. Each priority here is a set of new queues for instances to race to.
func TestDelayQueuesFlowWhenInstancesDeclareThemAtOnce(t *testing.T) {
	t.Parallel()
	const instances, priorities, each = 8, 30, 8
	for name, failure := range map[string]error{"tier": errBoom, "ladder": retry.After(errBoom, 110*ms)} {
		t.Run(name, func(t *testing.T) {
			config := millpond.Config{AMQP: testpond.QueueConfig(testenv.AMQPURL(t), "classic"), Default: withSteps(10 * ms)}
			var handled atomic.Int32
			for range instances {
				r := testpond.New(t, config)
				r.Queue = "work"
				r.Handle(priorities*each, func(msg *message.Message) error {
					if retry.Count(msg.Context()) == 0 {
						return failure
					}
					handled.Add(1)
					return nil
				})
			}
			ch := testenv.Channel(t, config.AMQP.Connection.AmqpURI)
			pace := time.Tick(2 * ms) // so that some find the queue half made
			for i := range priorities * each {
				<-pace
				require.NoError(t, ch.Publish("", "work", false, false, amqp091.Publishing{Priority: uint8(1 + i/each)}))
			}
			require.Eventually(t, func() bool { return handled.Load() >= priorities*each }, testpond.Patience, testpond.Tick)
		})
	}
}

func TestAMessageReplayedOutOfATierHasNoExpirationOfOurs(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(time.Hour)})
	expirations := make(chan string, 3)
	r.Handle(1, func(msg *message.Message) error {
		received, _ := rabbitmq.Received(msg.Context())
		expirations <- received.Expiration
		return errBoom
	})
	r.Send(r.Queue, "waiting")
	r.Await(delivery.Retried, 1)

	letters, err := deadletter.Open(deadletter.Config{URL: r.URL})
	require.NoError(t, err)
	defer letters.Close()
	_, err = letters.Foreign(r.Queue+".retry.1h").Replay(t.Context(), deadletter.Filter{}, deadletter.ReplayOptions{})
	require.NoError(t, err)
	r.Await(delivery.Retried, 2)
	assert.Equal(t, []string{"", ""}, []string{<-expirations, <-expirations})
}
