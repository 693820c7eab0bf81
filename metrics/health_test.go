package metrics_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/rig"
	"github.com/millpond-go/millpond/internal/testenv"
	"github.com/millpond-go/millpond/metrics"
)

func TestHealthCountsTwoSubscriptionsToOneQueueThroughAnOutage(t *testing.T) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.AMQPURL(t))
	r := rig.New(t, millpond.Config{AMQP: rig.QueueConfig(proxy.URL(), "classic")})
	for _, handler := range []string{"one", "two"} {
		r.Router.AddConsumerHandler(handler, "q", r.Subscriber(millpond.SubscriberConfig{}), failOnBad)
	}
	r.Run()
	collector := metrics.NewHealth(r.Health, metrics.Config{})
	healthy := map[string]float64{
		"connected": 1, "subscriptions q consuming": 2, "subscriptions q standing_by": 0,
		"subscriptions q paused": 0, "subscriptions q reconnecting": 0, "subscriptions q stuck": 0,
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
	assert.Len(t, seen, 1+4*5, "the connection, and five states of three queues and the overflow")
}
