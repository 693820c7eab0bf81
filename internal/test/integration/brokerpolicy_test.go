package integration

import (
	"bytes"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/keepalive"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/metrics"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

type policyLog struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *policyLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *policyLog) count(text string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), text)
}

func checkedConfig(t *testing.T) (millpond.Config, *policyLog) {
	log := &policyLog{}
	return millpond.Config{
		AMQP: testpond.QueueConfig(testenv.AMQPURL(t), "classic"), ManagementURL: testenv.ManagementURL(t),
		Logger: slog.New(slog.NewTextHandler(log, nil)),
	}, log
}

func TestAHarmfulPolicyIsRefusedBeforeItsQueuesExist(t *testing.T) {
	t.Parallel()
	config, _ := checkedConfig(t)
	r := testpond.New(t, config)
	subscriber := r.Subscriber(millpond.SubscriberConfig{})
	for want, definition := range map[string]testenv.Policy{
		"overflow=drop-head drops":    {"max-length": 5, "overflow": "drop-head"},
		"message-ttl=3600000 deletes": {"message-ttl": 3600000},
		"message-ttl=500 cuts delays": {"message-ttl": 500},
		"expires=60000 deletes":       {"expires": 60000},
		"delivery-limit=3 removes":    {"delivery-limit": 3},
	} {
		testenv.SetPolicy(t, r.URL, "tidy", "^orders", 0, definition)
		_, err := subscriber.Subscribe(t.Context(), "orders")
		require.ErrorIs(t, err, topology.ErrHarmfulPolicy)
		assert.ErrorContains(t, err, want)
		assert.True(t, strings.HasSuffix(err.Error(), "run: millpond topology apply --shield-only --vhost "+testenv.VHost(r.URL)+" orders"), err)
	}
	assert.Equal(t, -1, testenv.Depth(t, r.URL, "orders.dlq"))

	stock, err := r.Adapt(config.AMQP)
	require.NoError(t, err)
	stockSubscriber, err := amqp.NewSubscriber(stock, watermill.NopLogger{})
	require.NoError(t, err)
	defer stockSubscriber.Close()
	_, err = stockSubscriber.Subscribe(t.Context(), "orders")
	assert.ErrorIs(t, err, topology.ErrHarmfulPolicy)

	testenv.SetPolicy(t, r.URL, "tidy", "^orders", 0, testenv.Policy{"max-length": 5, "dead-letter-exchange": "dead"})
	testenv.SetPolicy(t, r.URL, "work queue alone", "^orders$", 1, testenv.Policy{"message-ttl": 500})
	_, err = subscriber.Subscribe(t.Context(), "orders")
	assert.NoError(t, err)
}

func TestAPolicyThatHarmsTheSharedQueuesIsRefusedByNew(t *testing.T) {
	t.Parallel()
	config, _ := checkedConfig(t)
	url := config.AMQP.Connection.AmqpURI
	testenv.SetPolicy(t, url, "dead", `^(?!amq\.)`, 0, testenv.Policy{"dead-letter-exchange": "dead", "dead-letter-routing-key": "dead"})
	_, err := millpond.New(config)
	require.ErrorIs(t, err, topology.ErrHarmfulPolicy)
	assert.ErrorContains(t, err, "reroutes delayed messages")

	testenv.Management(t, http.MethodDelete, "policies/"+testenv.VHost(url)+"/dead", nil, nil)
	testenv.SetOperatorPolicy(t, url, "plan", `\.dlq$`, testenv.Policy{"expires": 60000})
	_, err = millpond.New(config)
	require.ErrorContains(t, err, `operator policy "plan" harms queue "millpond.dlq"`)
	assert.ErrorContains(t, err, "no shield can override")
	assert.NotContains(t, err.Error(), "topology apply")
}

func TestAWrongManagementLoginIsRefusedButAnOutageIsNot(t *testing.T) {
	t.Parallel()
	config, log := checkedConfig(t)
	wrong, err := url.Parse(config.ManagementURL)
	require.NoError(t, err)
	wrong.User = url.UserPassword("nobody", "hunter2")
	config.ManagementURL = wrong.String()
	_, err = millpond.New(config)
	require.ErrorContains(t, err, "401")
	assert.NotContains(t, err.Error(), "hunter2")

	down := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }))
	defer down.Close()
	config.ManagementURL = down.URL
	testpond.New(t, config).Handle(1, func(*message.Message) error { return nil })
	assert.Equal(t, 1, log.count("unchecked until the management API answers"))
}

func TestAPolicyThatComesLaterIsReportedAndStopsNothing(t *testing.T) {
	t.Parallel()
	config, log := checkedConfig(t)
	r := testpond.New(t, config)
	r.Handle(1, func(*message.Message) error { return nil })
	testenv.SetPolicy(t, r.URL, "tidy", "^"+r.Queue, 0, testenv.Policy{"message-ttl": 3600000})
	require.Eventually(t, func() bool { return log.count("topology apply --shield-only") == 1 }, keepalive.Interval+testpond.Patience, testpond.Tick)
	assert.Zero(t, log.count("unchecked"))
	r.Send(r.Queue, "still handled")
	r.Await(delivery.Handled, 1)

	client, err := deadletter.Open(deadletter.Config{URL: r.URL, ManagementURL: config.ManagementURL})
	require.NoError(t, err)
	defer client.Close()
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewDepths(client, metrics.DepthConfig{Queues: []string{r.Queue}, Timeout: testpond.Patience}))
	assert.HTTPBodyContains(t, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP, http.MethodGet, "/", nil,
		`millpond_harmful_policies{queue="`+r.Queue+`"} 1`)
}

func TestWithoutTheAPIIdleQueuesDoNotExpire(t *testing.T) {
	t.Parallel()
	config, log := checkedConfig(t)
	config.ManagementURL = ""
	config.Default.Retry.Backoff = retry.Steps(time.Hour)
	r := testpond.New(t, config)
	assert.Equal(t, 1, log.count("broker policies are unchecked"), "at start-up")
	r.Handle(1, func(msg *message.Message) error {
		if strings.HasPrefix(string(msg.Payload), "hopeless") {
			return retry.Permanent(assert.AnError)
		}
		return assert.AnError
	})
	soon := message.NewMessage("soon", nil)
	delay.Message(soon, delay.For(5*time.Second))
	require.NoError(t, r.Publisher().Publish(r.Queue, soon))
	distant := message.NewMessage("distant", nil)
	delay.Message(distant, delay.For(90*time.Minute))
	require.NoError(t, r.Publisher().Publish(r.Queue, distant))
	r.Send(r.Queue, "hopeless 1")
	r.Await(delivery.Parked, 1)
	r.Send(r.Queue, "hopeless 2", "later")
	r.Await(delivery.Parked, 2)
	r.Await(delivery.Retried, 2)

	// Nobody keeps this one, so its end shows that the policy has struck.
	witness := config.Scheme.DLQ("witness")
	_, err := testenv.Channel(t, r.URL).QueueDeclare(witness.Name, true, false, false, false, witness.Arguments)
	require.NoError(t, err)
	testenv.SetPolicy(t, r.URL, "tidy", ".", 0, testenv.Policy{"expires": (keepalive.Interval + 15*time.Second).Milliseconds()})
	require.Eventually(t, func() bool { return testenv.Depth(t, r.URL, witness.Name) < 0 }, 3*testpond.Patience, time.Second)

	r.AwaitDepth(r.Queue+".dlq", 2)
	r.AwaitDepth(r.Queue+".retry.1h", 2)
	for _, name := range []string{r.Queue + ".suspects", "millpond.delay.to-queue." + r.Queue, "millpond.dlq"} {
		r.AwaitDepth(name, 0)
	}
	assert.Equal(t, "hopeless 1", string(testenv.Take(t, r.URL, r.Queue+".dlq").Body))
	for _, name := range []string{r.Queue + ".retry.1h", "millpond.delay.1h"} {
		assert.False(t, testenv.Take(t, r.URL, name).Redelivered, name)
	}
	assert.Equal(t, 1, log.count("broker policies are unchecked"))
	assert.Zero(t, log.count("cannot keep"))
}

func TestARedeliveryIsCopiedOnlyNearItsQueuesLimit(t *testing.T) {
	t.Parallel()
	const drops = 6
	for name, c := range map[string]struct {
		noAPI, copied bool
		policy        int
	}{
		"the default limit": {},
		"a high limit":      {policy: 100},
		"a low limit":       {policy: drops, copied: true},
		"an unknown limit":  {noAPI: true, copied: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := testenv.AMQPURL(t)
			config := millpond.Config{AMQP: testpond.QueueConfig(url, "quorum")}
			if !c.noAPI {
				config.ManagementURL = testenv.ManagementURL(t)
			}
			r := testpond.New(t, config)
			if c.policy > 0 {
				testenv.SetPolicy(t, url, "limit", "^"+r.Queue+"$", 0, testenv.Policy{"delivery-limit": c.policy})
			}
			declare(t, r, r.Queue, config.AMQP.Queue.Arguments)
			r.Send(r.Queue, "first", "second")
			for range drops {
				proxy := testenv.NewProxy(t, url)
				_, _, err := testenv.Channel(t, proxy.URL()).Get(r.Queue, false)
				require.NoError(t, err)
				proxy.Cut()
				r.AwaitDepth(r.Queue, 2)
			}

			handled := make(chan string, 2)
			r.Handle(1, func(msg *message.Message) error {
				handled <- string(msg.Payload)
				return nil
			})
			r.Await(delivery.Handled, 2)
			assert.Equal(t, c.copied, len(r.Outcomes(delivery.PutOff)) > 0)
			if !c.copied {
				assert.Equal(t, "first", <-handled)
			}
		})
	}
}
