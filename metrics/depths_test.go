package metrics_test

import (
	"log/slog"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/metrics"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

func open(t *testing.T, config deadletter.Config) *deadletter.Client {
	t.Helper()
	client, err := deadletter.Open(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	return client
}

func TestDepthsFollowTheBroker(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(time.Hour)}}})
	r.Queue = "q"
	r.Handle(1, func(msg *message.Message) error {
		if string(msg.Payload) == "hopeless" {
			return retry.Permanent(assert.AnError)
		}
		return assert.AnError
	})
	proxy := testenv.NewProxy(t, r.URL)
	config := metrics.DepthConfig{MaxAge: time.Millisecond, Timeout: 500 * time.Millisecond, Logger: slog.New(slog.DiscardHandler)}
	discovering := metrics.NewDepths(open(t, deadletter.Config{URL: r.URL, ManagementURL: testenv.ManagementURL(t)}), config)
	config.Queues = []string{"q", "q"}
	amqpOnly := metrics.NewDepths(open(t, deadletter.Config{URL: proxy.URL()}), config)

	for round := 1; round <= 2; round++ {
		r.Send("q", "later", "later", "hopeless")
		r.Await(delivery.Parked, round)
		want := map[string]float64{"depth_up q": 1, "waiting_messages 1h q": float64(2 * round), "parked_messages q": float64(round)}
		awaitSeries(t, amqpOnly, want)
		want["held_messages q"] = 0
		awaitSeries(t, discovering, want)
	}

	proxy.Stall()
	awaitSeries(t, amqpOnly, map[string]float64{"depth_up q": 0})
	assert.Len(t, scrape(t, amqpOnly), 1, "no stale counts")
	proxy.Restore()
	awaitSeries(t, amqpOnly, map[string]float64{"depth_up q": 1, "parked_messages q": 2})
}

func TestAlertRulesNameRealSeries(t *testing.T) {
	t.Parallel()
	descs := make(chan *prometheus.Desc, 100)
	outcomes := metrics.New(metrics.Config{})
	outcomes.Describe(descs)
	metrics.NewDepths(nil, metrics.DepthConfig{}).Describe(descs)
	subscriptions := metrics.NewHealth(func() health.Report {
		return health.Report{Subscriptions: []health.Subscription{{Queue: "q", State: health.Consuming}}}
	}, metrics.Config{})
	subscriptions.Describe(descs)
	close(descs)
	var described string
	for desc := range descs {
		described += desc.String()
	}
	outcomes.OnOutcome(millpond.Outcome{Kind: delivery.Handled, Handler: "h", Queue: "q"})
	series := scrape(t, outcomes, subscriptions)

	text, err := os.ReadFile("alerts.yml")
	require.NoError(t, err)
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	require.NoError(t, yaml.Unmarshal(text, &file))
	require.NotEmpty(t, file.Groups[0].Rules)
	for _, rule := range file.Groups[0].Rules {
		uses := regexp.MustCompile(`(millpond_\w+?)(?:_bucket)?\b(?:\{outcome!?="(\w+)"\}|\{state="(\w+)"\})?`).FindAllStringSubmatch(rule.Expr, -1)
		assert.NotEmpty(t, uses, rule.Alert)
		for _, use := range uses {
			assert.Contains(t, described, `"`+use[1]+`"`, rule.Alert)
			if kind := use[2]; kind != "" {
				assert.Contains(t, series, "outcomes_total h "+kind+" q", rule.Alert)
			}
			if state := use[3]; state != "" {
				assert.Contains(t, series, "subscriptions q "+state, rule.Alert)
			}
		}
	}
}

func TestJitteredRetriesCountUnderTheirOwnQueue(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(time.Hour), Jitter: 0.001}}})
	for queue, failure := range map[string]error{"a": assert.AnError, "b": retry.After(assert.AnError, time.Hour+time.Second)} {
		r.Router.AddConsumerHandler(queue, queue, r.Subscriber(millpond.SubscriberConfig{Concurrency: 4}), func(*message.Message) error { return failure })
	}
	r.Run()
	r.Send("a", "1", "2", "3")
	r.Send("b", "4", "5")
	r.Await(delivery.Retried, 5)

	for _, managementURL := range []string{"", testenv.ManagementURL(t)} {
		client := open(t, deadletter.Config{URL: r.URL, ManagementURL: managementURL})
		depths := metrics.NewDepths(client, metrics.DepthConfig{Queues: []string{"a", "b"}, MaxAge: time.Millisecond})
		awaitSeries(t, depths, map[string]float64{"waiting_messages other a": 3, "waiting_messages other b": 2})
		status, err := client.Status(t.Context(), "a", "b")
		require.NoError(t, err)
		assert.Equal(t, []int{3, 2}, []int{status.Queues[0].Waiting(), status.Queues[1].Waiting()})
		assert.Empty(t, status.Ladder)
	}
}
