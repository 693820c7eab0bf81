package integration

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	workerEnv   = "MILLPOND_TEST_WORKER"
	crashedCode = 3
)

func TestMain(m *testing.M) {
	if args := strings.Fields(os.Getenv(workerEnv)); len(args) > 0 {
		fmt.Fprintln(os.Stderr, crashingWorker(args[0], args[1], args[2], args[3]))
		os.Exit(1)
	}
	m.Run()
}

func limitedQueue(url, queueType, deliveryLimit string) amqp.Config {
	config := testpond.QueueConfig(url, queueType)
	if limit, err := strconv.Atoi(deliveryLimit); err == nil {
		config.Queue.Arguments["x-delivery-limit"] = limit
	}
	return config
}

// crashingWorker prints each payload that it handles, and dies on "killer".
func crashingWorker(url, queueType, deliveryLimit, queue string) error {
	pond, err := millpond.New(millpond.Config{AMQP: limitedQueue(url, queueType, deliveryLimit)})
	if err != nil {
		return err
	}
	subscriber, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})
	if err != nil {
		return err
	}
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("handler", queue, subscriber, func(msg *message.Message) error {
		if string(msg.Payload) == "killer" {
			os.Exit(crashedCode)
		}
		time.Sleep(30 * ms) // slow enough to be caught in the killer's crashes
		_, err := fmt.Printf("%s\n", msg.Payload)
		return err
	})
	return router.Run(context.Background())
}

func TestAMessageThatKillsTheProcessIsParkedAndItsNeighboursAreHandled(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		queueType, deliveryLimit string
		crashes                  int
	}{{"classic", "none", 6}, {"quorum", "none", 6}, {"quorum", "3", 5}} {
		t.Run(c.queueType+", delivery limit "+c.deliveryLimit, func(t *testing.T) {
			t.Parallel()
			config := limitedQueue(testenv.AMQPURL(t), c.queueType, c.deliveryLimit)
			r := testpond.New(t, millpond.Config{AMQP: config})
			declare(t, r, r.Queue, config.Queue.Arguments)
			r.Send(r.Queue, append([]string{"before", "killer"}, numbered(20)...)...)

			var handled logBuffer
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			crashes := make(chan int)
			go func() {
				n := 0
				for ; n < 30; n++ {
					worker := exec.CommandContext(ctx, os.Args[0])
					worker.Env = append(os.Environ(), fmt.Sprint(workerEnv, "=", r.URL, " ", c.queueType, " ", c.deliveryLimit, " ", r.Queue))
					worker.Stdout = &handled
					if _ = worker.Run(); worker.ProcessState.ExitCode() != crashedCode {
						break
					}
				}
				crashes <- n
			}()

			r.AwaitDepth(r.Queue+".dlq", 1)
			require.EventuallyWithT(t, func(t *assert.CollectT) {
				assert.Subset(t, strings.Fields(handled.String()), append(numbered(20), "before"))
			}, testpond.Patience, testpond.Tick)
			stop()
			assert.Equal(t, c.crashes, <-crashes)
			parked := testenv.Take(t, r.URL, r.Queue+".dlq")
			assert.Equal(t, "killer", string(parked.Body))
			assert.Contains(t, parked.Headers["reason_poisoned"], "while this message ran alone")
			r.AwaitDepth(r.Queue+".dlq", 0)
		})
	}
}

func TestSuspectsDoNotStarveOtherQueuesBesideASlowHandler(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	succeed := func(*message.Message) error { return nil }
	slowStarted, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	r.Router.AddConsumerHandler("slow", r.Queue+"-slow", r.Subscriber(millpond.SubscriberConfig{}), func(*message.Message) error {
		close(slowStarted)
		<-release
		return nil
	})
	r.Router.AddConsumerHandler("other", r.Queue+"-other", r.Subscriber(millpond.SubscriberConfig{}), succeed)
	r.Handle(1, succeed)
	r.Send(r.Queue+"-slow", "slow")
	<-slowStarted

	for range 20 { // five seconds each would outlast the test's patience
		sendRaw(t, r, suspect(r))
	}
	r.Send(r.Queue+"-other", numbered(100)...)
	r.Await(delivery.Handled, 120)
}

// Each cut returns the message, and the next instance cannot know that the last one lived.
func TestLostConnectionsAreNotTakenForCrashesByOtherInstances(t *testing.T) {
	t.Parallel()
	direct := testenv.AMQPURL(t)
	config, proxy := viaProxy(t, testpond.QueueConfig(direct, "quorum"))
	r := testpond.New(t, millpond.Config{AMQP: config})
	r.Handle(1, func(*message.Message) error { return nil })
	proxy.Refuse()
	proxy.Cut()
	awaitState(t, r, health.Reconnecting)

	suspects := r.Queue + ".suspects"
	require.NoError(t, testenv.Channel(t, direct).Publish("", suspects, false, false, suspect(r)))
	for range 3 {
		other := testenv.Channel(t, direct)
		require.Eventually(t, func() bool {
			_, found, err := other.Get(suspects, false)
			return found && err == nil
		}, testpond.Patience, testpond.Tick)
		require.NoError(t, other.Close())
	}
	require.Eventually(t, func() bool { return testenv.Depth(t, direct, suspects) == 1 }, testpond.Patience, testpond.Tick)
	proxy.Restore()

	r.Await(delivery.Handled, 1)
	assert.Empty(t, r.Outcomes(delivery.Parked))
}

// suspect is a message that has been left unsettled twice.
func suspect(r *testpond.Service) amqp091.Publishing {
	return amqp091.Publishing{Headers: amqp091.Table{"millpond-queue": r.Queue, "millpond-suspicions": "2"}}
}
