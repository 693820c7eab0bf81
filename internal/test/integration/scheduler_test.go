package integration

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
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
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

// viaProxy returns a config whose connections the proxy can cut.
func viaProxy(t *testing.T, config amqp.Config) (amqp.Config, *testenv.Proxy) {
	proxy := testenv.NewProxy(t, config.Connection.AmqpURI)
	config.Connection.AmqpURI = proxy.URL()
	return config, proxy
}

func awaitState(t *testing.T, r *testpond.Service, want health.State) health.Subscription {
	t.Helper()
	var sub health.Subscription
	require.Eventually(t, func() bool {
		sub = r.Health().Subscriptions[0]
		return sub.State == want
	}, testpond.Patience, testpond.Tick, "the state never became %s", want)
	return sub
}

func reconnect(t *testing.T, r *testpond.Service, proxy *testenv.Proxy, then health.State) health.Subscription {
	proxy.Refuse()
	proxy.Cut()
	awaitState(t, r, health.Reconnecting)
	proxy.Restore()
	return awaitState(t, r, then)
}

// Each priority's tier is made by its first failure, whose ack then waits for the tier to age.
func TestAnAckThatWaitsForANewTierHoldsUpNoOtherMessage(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(400 * ms)})
		var calls testpond.Calls
		r.Handle(1, func(msg *message.Message) error {
			if calls.Add(msg) == 1 && strings.HasPrefix(string(msg.Payload), "fails") {
				return errBoom
			}
			return nil
		})
		failing := typedMessage()
		failing.Priority = 0
		assertNoAgeing(t, func() time.Duration {
			failing.Priority++
			fails, healthy := fmt.Sprint("fails", failing.Priority), fmt.Sprint("healthy", failing.Priority)
			failing.Body = []byte(fails)
			sendRaw(t, r, failing)
			require.Eventually(t, func() bool { return len(calls.Of(fails)) > 0 }, testpond.Patience, ms)
			r.Send(r.Queue, healthy)
			r.Await(delivery.Handled, 2*int(failing.Priority))

			calls.AssertGaps(t, fails, 400*ms)
			failed := calls.Of(fails)[0]
			return max(calls.Of(healthy)[0].Sub(failed), calls.Of(fails)[1].Sub(failed))
		})
	})
}

func TestDroppedConnectionsRepeatNoCallAndMoveNoMessage(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		const concurrency, total = 32, 128
		config, proxy := viaProxy(t, config)
		r := testpond.New(t, millpond.Config{AMQP: config})
		var calls testpond.Calls
		var started atomic.Int32
		wave := make(chan struct{})
		r.Handle(concurrency, func(msg *message.Message) error {
			calls.Add(msg)
			started.Add(1)
			<-wave
			return nil
		})
		r.Send(r.Queue, numbered(total)...)
		for done := 0; done < total; done += concurrency {
			require.Eventually(t, func() bool { return int(started.Load()) == done+concurrency }, testpond.Patience, testpond.Tick, "all slots are in use")
			for range 2 {
				reconnect(t, r, proxy, health.Consuming)
			}
			for range concurrency {
				wave <- struct{}{}
			}
		}
		r.Await(delivery.Handled, total)
		require.NoError(t, r.Router.Close())
		assert.EqualValues(t, total, started.Load())
		assert.Empty(t, r.Outcomes(delivery.PutOff))
	})
}

func TestAReconnectKeepsTheOrder(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		const total = 60
		config.Consume.Qos.PrefetchCount = 10
		config, proxy := viaProxy(t, config)
		r := testpond.New(t, millpond.Config{AMQP: config, Default: millpond.Policy{Dedup: dedup.Config{Store: dedup.NewMemoryStore(0)}}})
		declare(t, r, r.Queue, config.Queue.Arguments)
		r.Send(r.Queue, numbered(total)...)
		calls := make(chan string, 2*total)
		r.Handle(1, func(msg *message.Message) error {
			if calls <- string(msg.Payload); len(calls)%7 == 0 {
				proxy.Cut()
			}
			return nil
		})
		r.Await(delivery.Handled, total)
		require.NoError(t, r.Router.Close())
		for _, want := range numbered(total) {
			require.Equal(t, want, <-calls)
		}
		assert.Empty(t, calls)
	})
}

func TestAJobThatAlwaysOutlastsItsConnectionEnds(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		err   error
		end   delivery.Kind
		calls int
	}{
		"if it succeeds": {nil, delivery.Duplicate, 1},
		"if it fails":    {errBoom, delivery.Parked, 2}, // the first time, the connection may be to blame
	} {
		t.Run(name, func(t *testing.T) {
			testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
				direct := config.Connection.AmqpURI
				config, proxy := viaProxy(t, config)
				r := testpond.New(t, millpond.Config{AMQP: config, Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Never}}})
				// An ack waits for a new tier to age, and would not be sent before the next cut.
				conn, err := amqp091.Dial(direct)
				require.NoError(t, err)
				defer conn.Close()
				require.NoError(t, topology.DeclareAndAge(conn, topology.Scheme{}.Plan(r.Queue, nil, typedMessage().Priority)))
				var calls testpond.Calls
				r.Handle(1, func(msg *message.Message) error {
					if calls.Add(msg); string(msg.Payload) == "last" {
						return nil
					}
					for range 4 {
						reconnect(t, r, proxy, health.Consuming)
					}
					return c.err
				})
				require.NoError(t, testenv.Channel(t, direct).Publish("", r.Queue, false, false, typedMessage()))
				r.Await(c.end, 1)
				r.Send(r.Queue, "last") // behind any redelivery
				require.Eventually(t, func() bool { return len(calls.Of("last")) > 0 }, testpond.Patience, testpond.Tick)
				require.NoError(t, r.Router.Close())
				assert.Len(t, calls.Of(string(typedMessage().Body)), c.calls)
				assert.Equal(t, 0, testenv.Depth(t, direct, r.Queue))
			})
		})
	}
}

func TestALongJobThatFailsIsNotLostToTheDeliveryLimit(t *testing.T) {
	t.Parallel()
	direct := testenv.AMQPURL(t)
	config, proxy := viaProxy(t, limitedQueue(direct, "quorum", "4"))
	r := testpond.New(t, millpond.Config{AMQP: config})
	var calls testpond.Calls
	result := make(chan error)
	defer close(result)
	r.Handle(4, func(msg *message.Message) error {
		if calls.Add(msg); string(msg.Payload) == "job" && len(calls.Of("job")) == 1 {
			return <-result
		}
		return nil
	})
	awaitCalls := func(payload string, n int) {
		require.Eventually(t, func() bool { return len(calls.Of(payload)) >= n }, testpond.Patience, testpond.Tick, payload)
	}
	r.Send(r.Queue, "job")
	awaitCalls("job", 1)
	for _, later := range numbered(3) { // each shows that the job has been delivered again
		reconnect(t, r, proxy, health.Consuming)
		r.Send(r.Queue, later)
		awaitCalls(later, 1)
	}
	for range 3 {
		assert.ErrorContains(t, reconnect(t, r, proxy, health.Paused).Err, "delivery limit")
	}
	assert.Len(t, calls.Of("job"), 1)
	result <- errBoom
	awaitCalls("job", 2)
}

// These share a private broker whose consumer timeout is short.
func testConsumerTimeout(t *testing.T, broker *testenv.RabbitMQ) {
	const timeout = 6 * time.Second
	broker.Ctl("eval", fmt.Sprintf("application:set_env([{rabbit, [{consumer_timeout, %d}, {channel_tick_interval, 200}]}]).", timeout.Milliseconds()))
	defer broker.Ctl("eval", "application:set_env(rabbit, consumer_timeout, 1800000).")
	start := func(t *testing.T, concurrency int, handle func(*testpond.Service)) (*testpond.Service, *testpond.Calls, *logBuffer) {
		var logs logBuffer
		var calls testpond.Calls
		r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(broker.URL(), "quorum"), Logger: logs.logger()})
		subscriber := r.Subscriber(millpond.SubscriberConfig{Concurrency: concurrency, DrainTimeout: 300 * ms})
		r.Router.AddConsumerHandler("handler", r.Queue, subscriber, func(msg *message.Message) error {
			calls.Add(msg)
			handle(r)
			return nil
		})
		r.Run()
		return r, &calls, &logs
	}

	r, calls, logs := start(t, 2, func(*testpond.Service) { time.Sleep(timeout * 40 / 100) })
	r.Send(r.Queue, numbered(8)...)
	long, longCalls, longLogs := start(t, 1, func(r *testpond.Service) { awaitState(t, r, health.Stuck) })
	long.Send(long.Queue, "job")

	r.Await(delivery.Handled, 8)
	for _, payload := range numbered(8) {
		assert.Len(t, calls.Of(payload), 1)
	}
	assert.NotContains(t, logs.String(), "consumer timeout")

	long.Await(delivery.Duplicate, 1)
	assert.Len(t, longCalls.Of("job"), 1)
	assert.Regexp(t, "outlasted the broker's consumer timeout; raise consumer_timeout", longLogs.String())
	assert.Regexp(t, `stuck.* queue=\w+ handler=handler`, longLogs.String())
}

func TestAConsumerThatTheBrokerCancelsIsReplaced(t *testing.T) {
	t.Parallel()
	var logs logBuffer
	r := testpond.New(t, millpond.Config{Logger: logs.logger()})
	r.Handle(1, func(*message.Message) error { return nil })
	_, err := testenv.Channel(t, r.URL).QueueDelete(r.Queue, false, false, false)
	require.NoError(t, err)
	r.AwaitDepth(r.Queue, 0)
	assert.Contains(t, logs.String(), "from RabbitMQ 4.3, a message outlasted the broker's consumer timeout")
}

func TestARetryThatABrokerPolicyReleasesEarlyIsPutBack(t *testing.T) {
	t.Parallel()
	for name, definition := range map[string]map[string]any{
		"a shorter TTL":  {"message-ttl": 100},
		"a length limit": {"max-length": 1, "overflow": "drop-head"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := testpond.New(t, millpond.Config{Default: withSteps(3 * time.Second)})
			testenv.Management(t, "PUT", "/policies/"+testenv.VHost(r.URL)+"/tiers", map[string]any{"pattern": `\.retry\.`, "apply-to": "queues", "definition": definition}, nil)
			var calls testpond.Calls
			r.Handle(1, func(msg *message.Message) error {
				calls.Add(msg)
				return failOnce(msg)
			})
			r.Send(r.Queue, numbered(4)...)
			r.Await(delivery.Handled, 4)
			for _, payload := range numbered(4) {
				calls.AssertGaps(t, payload, 3*time.Second)
			}
		})
	}
}

// Not parallel, since it measures the heap.
func TestLargeBodiesAreBoundedAndLetGo(t *testing.T) {
	const size, total, concurrency = 2 << 20, 130, 4
	liveBytes := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // pools are emptied by the second
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	config := amqp.NewDurableQueueConfig(testenv.AMQPURL(t))
	pond, err := millpond.New(millpond.Config{AMQP: config})
	require.NoError(t, err)
	defer pond.Close()
	subscriber, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: concurrency})
	require.NoError(t, err)
	queue, body := testenv.Name(t), make([]byte, size)
	require.NoError(t, subscriber.SubscribeInitialize(queue))
	for i := range total {
		require.NoError(t, pond.Publisher().Publish(queue, message.NewMessage(fmt.Sprint(i), body)))
	}

	before := liveBytes()
	var handled atomic.Int32
	var peaks sync.Map
	router := message.NewDefaultRouter(nil)
	defer router.Close()
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("handler", queue, subscriber, func(*message.Message) error {
		if n := handled.Add(1); n >= 30 && n < 30+concurrency {
			time.Sleep(time.Second) // in which the window fills
			peaks.Store(liveBytes()-before, nil)
		}
		return nil
	})
	go func() { assert.NoError(t, router.Run(context.Background())) }()
	require.Eventually(t, func() bool { return handled.Load() == total && liveBytes()-before < 4*size }, testpond.Patience, 10*testpond.Tick)
	for peak := range peaks.Range {
		assert.Less(t, peak, int64(160<<20))
	}
}

func TestHealthFollowsTheConnection(t *testing.T) {
	t.Parallel()
	config, proxy := viaProxy(t, testpond.QueueConfig(testenv.AMQPURL(t), "quorum"))
	r := testpond.New(t, millpond.Config{AMQP: config})
	subscriber := r.Subscriber(millpond.SubscriberConfig{})
	r.Router.AddConsumerHandler("handler", r.Queue, subscriber, failOnce)
	r.Run()
	probes := func() (codes []int) {
		for _, probe := range []http.Handler{health.Readiness(r.Health), health.Liveness(r.Health)} {
			response := httptest.NewRecorder()
			probe.ServeHTTP(response, httptest.NewRequest("GET", "/", nil))
			codes = append(codes, response.Code)
		}
		return codes
	}
	assert.Equal(t, []int{200, 200}, probes())
	assert.True(t, subscriber.IsConnected())

	cut := time.Now()
	proxy.Refuse()
	proxy.Cut()
	sub := awaitState(t, r, health.Reconnecting)
	assert.WithinRange(t, sub.Since, cut, time.Now())
	assert.Error(t, sub.Err)
	assert.Equal(t, []int{503, 200}, probes())
	assert.False(t, subscriber.IsConnected())

	proxy.Restore()
	require.Eventually(t, func() bool { return slices.Equal(probes(), []int{200, 200}) && subscriber.IsConnected() }, testpond.Patience, testpond.Tick)
}

func TestConnectWaitsOnlyForABrokerThatIsNotUp(t *testing.T) {
	t.Parallel()
	config, proxy := viaProxy(t, amqp.NewDurableQueueConfig(testenv.AMQPURL(t)))
	proxy.Refuse()
	connect := func(ctx context.Context, onceWaiting func()) (*millpond.Pond, error) {
		var logs logBuffer
		go func() {
			assert.Eventually(t, func() bool { return strings.Contains(logs.String(), "waiting for the broker") }, testpond.Patience, testpond.Tick)
			onceWaiting()
		}()
		return millpond.Connect(ctx, millpond.Config{AMQP: config, Logger: logs.logger()})
	}
	_, err := connect(context.WithCancel(t.Context()))
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "connect to RabbitMQ at")

	pond, err := connect(t.Context(), proxy.Restore)
	require.NoError(t, err)
	require.NoError(t, pond.Close())

	wrong, err := url.Parse(proxy.URL())
	require.NoError(t, err)
	wrong.User = url.UserPassword("guest", "wrong")
	_, err = millpond.Connect(t.Context(), millpond.Config{AMQP: amqp.NewDurableQueueConfig(wrong.String())})
	assert.ErrorContains(t, err, "403")
}

func TestALaterEqualMessageIsNotTakenForOneWhoseAckWasLost(t *testing.T) {
	t.Parallel()
	direct := testenv.AMQPURL(t)
	config, proxy := viaProxy(t, testpond.QueueConfig(direct, "classic"))
	r := testpond.New(t, millpond.Config{AMQP: config})
	r.Handle(1, func(*message.Message) error { return nil })
	ch, off := testenv.Channel(t, direct), amqp091.Publishing{MessageId: "constant", Body: []byte("off")}
	require.NoError(t, ch.Publish("", r.Queue, false, false, off))
	r.Await(delivery.Handled, 1)
	time.Sleep(2 * time.Second) // by when its ack has surely arrived

	proxy.Refuse()
	proxy.Cut()
	awaitState(t, r, health.Reconnecting)
	require.NoError(t, ch.Publish("", r.Queue, false, false, off))
	require.Eventually(t, func() bool { _, found, _ := ch.Get(r.Queue, false); return found }, testpond.Patience, testpond.Tick)
	require.NoError(t, ch.Close()) // as another instance that is deployed
	proxy.Restore()
	r.Await(delivery.Handled, 2)
}

func TestACallWhoseAckWentIntoASilentConnectionIsNotRepeated(t *testing.T) {
	t.Parallel()
	config, proxy := viaProxy(t, testpond.QueueConfig(testenv.AMQPURL(t), "classic"))
	config.Connection.AmqpURI += "?heartbeat=2"
	r := testpond.New(t, millpond.Config{AMQP: config})
	var calls atomic.Int32
	r.Handle(1, func(*message.Message) error {
		if calls.Add(1) == 1 {
			proxy.Stall()
		}
		return nil
	})
	require.NoError(t, testenv.Channel(t, r.URL).Publish("", r.Queue, false, false, amqp091.Publishing{MessageId: "1"}))
	awaitState(t, r, health.Reconnecting)
	proxy.Cut()
	proxy.Restore()
	r.Await(delivery.Duplicate, 1)
	assert.EqualValues(t, 1, calls.Load())
}

func TestAHealthyLongJobStaysAliveThroughAReconnect(t *testing.T) {
	t.Parallel()
	config, proxy := viaProxy(t, testpond.QueueConfig(testenv.AMQPURL(t), "classic"))
	r := testpond.New(t, millpond.Config{AMQP: config})
	started, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	r.Router.AddConsumerHandler("handler", r.Queue, r.Subscriber(millpond.SubscriberConfig{DrainTimeout: 100 * ms}), func(*message.Message) error {
		close(started)
		<-release
		return nil
	})
	r.Run()
	r.Send(r.Queue, "job")
	<-started
	proxy.Cut()
	awaitState(t, r, health.Stuck)
	assert.NoError(t, r.Health().Live())
}
