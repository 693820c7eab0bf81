package metrics_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/metrics"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestHealthCountsTwoSubscriptionsToOneQueueThroughAnOutage(t *testing.T) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.AMQPURL(t))
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(proxy.URL(), "classic")})
	for _, handler := range []string{"one", "two"} {
		r.Router.AddConsumerHandler(handler, "q", r.Subscriber(millpond.SubscriberConfig{}), failOnBad)
	}
	r.Run()
	collector := metrics.NewHealth(r.Health, metrics.Config{})
	healthy := map[string]float64{
		"connected": 1, "subscriptions q consuming": 2, "subscriptions q standing_by": 0,
		"subscriptions q paused": 0, "subscriptions q reconnecting": 0, "subscriptions q stuck": 0,
		"hung_subscriptions q": 0, "blocked_keys q": 0, "oldest_blocked_key_age_seconds q": 0,
	}
	assert.Equal(t, healthy, scrape(t, collector))

	proxy.Refuse()
	proxy.Cut()
	awaitSeries(t, collector, map[string]float64{"connected": 0, "subscriptions q consuming": 0, "subscriptions q reconnecting": 2})
	proxy.Restore()
	awaitSeries(t, collector, healthy)

	require.NoError(t, r.Router.Close())
	require.NoError(t, r.Close())
	assert.Equal(t, map[string]float64{"connected": 0}, scrape(t, collector))
}

func TestAHungCallIsCountedApartFromALongJob(t *testing.T) {
	t.Parallel()
	report := health.Report{Subscriptions: []health.Subscription{
		{Queue: "hung", State: health.Stuck, Err: health.ErrHung},
		{Queue: "long", State: health.Stuck, Err: errors.New("a call has outlived its channel")},
	}}
	assert.Subset(t, scrape(t, metrics.NewHealth(func() health.Report { return report }, metrics.Config{})), map[string]float64{
		"subscriptions hung stuck": 1, "hung_subscriptions hung": 1, "subscriptions long stuck": 1, "hung_subscriptions long": 0,
	})
}

func TestABlockedKeyShowsInTheGaugesAndNotInTheHandlersTimes(t *testing.T) {
	t.Parallel()
	outcomes := metrics.New(metrics.Config{})
	r := testpond.New(t, millpond.Config{OnOutcome: outcomes.OnOutcome, Default: millpond.Policy{
		Retry: retry.Config{Backoff: retry.Steps(time.Second, time.Second)},
		Order: order.Config{Key: order.ByRoutingKey, Store: order.NewMemoryStore()},
	}})
	r.Queue = "q"
	r.Handle(1, failOnBad)
	began := time.Now()
	r.Send("q", "bad", "good", "good")
	awaitSeries(t, outcomes, map[string]float64{"outcomes_total handler parked q": 3})

	series := scrape(t, outcomes, metrics.NewHealth(r.Health, metrics.Config{}))
	assert.Subset(t, series, map[string]float64{"blocked_keys q": 1, "outcomes_total handler order_lost q": 0, "handler_duration_seconds handler q": 3})
	assert.GreaterOrEqual(t, series["outcomes_total handler blocked q"], 2.0)
	assert.LessOrEqual(t, series["retry_lateness_seconds handler q"], 4.0, "two retries, and two messages that were parked behind")
	assert.Greater(t, series["oldest_blocked_key_age_seconds q"], 2.0)
	assert.Less(t, series["oldest_blocked_key_age_seconds q"], time.Since(began).Seconds())
}

func TestHealthsLabelsStayBoundedAsQueuesComeAndGo(t *testing.T) {
	t.Parallel()
	var report health.Report
	collector := metrics.NewHealth(func() health.Report { return report }, metrics.Config{MaxPairs: 3})
	seen := map[string]bool{}
	for i := range 50 {
		report.Subscriptions = []health.Subscription{
			{Queue: "not UTF-8: \xff", State: health.Paused},
			{Queue: "not UTF-8: \xfe", State: health.Paused},
			{Queue: fmt.Sprint("amq.gen-", i), State: health.Consuming},
			{Queue: fmt.Sprint("replies.", i), State: health.Stuck},
		}
		for series := range scrape(t, collector) {
			seen[series] = true
		}
	}
	assert.Subset(t, scrape(t, collector), map[string]float64{
		"subscriptions not UTF-8: \uFFFD paused": 2, "subscriptions amq.gen consuming": 1, "subscriptions other stuck": 1,
	})
	assert.Len(t, seen, 1+4*(5+3), "the connection, and five states and three gauges of three queues and the overflow")
}
