package metrics_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/metrics"
	"github.com/millpond-go/millpond/middleware/batch"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/retry"
)

// scrape returns each series by its name and label values. A histogram gives its count.
func scrape(t *testing.T, collectors ...prometheus.Collector) map[string]float64 {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collectors...)
	families, err := registry.Gather()
	assert.NoError(t, err)
	values := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			key := strings.TrimPrefix(family.GetName(), "millpond_")
			for _, label := range m.GetLabel() {
				key += " " + label.GetValue()
			}
			values[key] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
	}
	return values
}

func awaitSeries(t *testing.T, collector prometheus.Collector, want map[string]float64) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) { assert.Subset(c, scrape(t, collector), want) }, testpond.Patience, 5*testpond.Tick)
}

func failOnBad(msg *message.Message) error {
	if string(msg.Payload) == "bad" {
		return errors.New("boom")
	}
	return nil
}

func TestOutcomesFollowAMessageToItsParkingAndReplay(t *testing.T) {
	t.Parallel()
	outcomes := metrics.New(metrics.Config{QueueLabel: func(string) string { return "q" }})
	r := testpond.New(t, millpond.Config{
		OnOutcome: outcomes.OnOutcome,
		Default:   millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(10*time.Millisecond, 10*time.Millisecond)}},
	})
	require.NoError(t, r.Pause("handler"))
	r.Handle(1, failOnBad)
	awaitSeries(t, outcomes, map[string]float64{"handler_paused handler": 1})
	require.NoError(t, r.Resume("handler"))

	r.Send(r.Queue, "good", "bad")
	awaitSeries(t, outcomes, map[string]float64{
		"handler_paused handler":             0,
		"outcomes_total handler handled q":   1,
		"outcomes_total handler retried q":   2,
		"outcomes_total handler parked q":    1,
		"outcomes_total handler discarded q": 0,
		"handler_duration_seconds handler q": 4,
		"retry_lateness_seconds handler q":   2,
		"replayed_total handler q":           0,
	})

	r.AwaitDepth(r.Queue+".dlq", 1)
	_, err := open(t, deadletter.Config{URL: r.URL}).Source(r.Queue).Replay(t.Context(), deadletter.Filter{}, deadletter.ReplayOptions{})
	require.NoError(t, err)
	awaitSeries(t, outcomes, map[string]float64{"replayed_total handler q": 1, "outcomes_total handler parked q": 2})
}

func TestAParkedOutputIsCountedBesideItsHandledInput(t *testing.T) {
	t.Parallel()
	outcomes := metrics.New(metrics.Config{})
	r := testpond.New(t, millpond.Config{OnOutcome: outcomes.OnOutcome})
	r.Router.AddHandler("h", "q", r.Subscriber(millpond.SubscriberConfig{}), "nowhere", r.Publisher(), message.PassthroughHandler)
	r.Run()
	r.Send("q", "event")
	awaitSeries(t, outcomes, map[string]float64{
		"outcomes_total h output_parked q": 1, "outcomes_total h handled q": 1, "outcomes_total h parked q": 0, "handler_duration_seconds h q": 1,
	})
}

func TestAHandlerIsPausedUntilItsStoreIsUpAndItsBrakeReleased(t *testing.T) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.RedisURL(t))
	options, err := redis.ParseURL(proxy.URL())
	require.NoError(t, err)
	client := redis.NewClient(options)
	t.Cleanup(func() { _ = client.Close() })
	outcomes := metrics.New(metrics.Config{})
	r := testpond.New(t, millpond.Config{
		OnOutcome: outcomes.OnOutcome,
		Default:   millpond.Policy{Dedup: dedup.Config{Store: redisstore.New(client).WithPrefix(testenv.Name(t))}},
	})
	r.Queue = "q"
	r.Handle(1, failOnBad)

	proxy.Refuse()
	r.Send("q", "good")
	awaitSeries(t, outcomes, map[string]float64{"handler_paused handler": 1})
	awaitSeries(t, metrics.NewHealth(r.Health, metrics.Config{}), map[string]float64{"subscriptions q paused": 1})
	require.NoError(t, r.Pause("handler"))
	assert.Subset(t, scrape(t, outcomes), map[string]float64{"handler_paused handler": 1}, "with both causes")
	require.NoError(t, r.Resume("handler"))
	assert.Subset(t, scrape(t, outcomes), map[string]float64{"handler_paused handler": 1}, "with the store still down")

	proxy.Restore()
	awaitSeries(t, outcomes, map[string]float64{"handler_paused handler": 0, "outcomes_total handler handled q": 1, "outcomes_total handler put_off q": 0})

	proxy.Refuse()
	proxy.Cut()
	r.Send("q", "good again")
	awaitSeries(t, outcomes, map[string]float64{"handler_paused handler": 1})
	require.NoError(t, r.Close())
	assert.Subset(t, scrape(t, outcomes), map[string]float64{"handler_paused handler": 0}, "an outage ends with its subscription")
}

func TestBatchesAndRatesAreMeasured(t *testing.T) {
	t.Parallel()
	outcomes := metrics.New(metrics.Config{})
	r := testpond.New(t, millpond.Config{OnOutcome: outcomes.OnOutcome, Default: millpond.Policy{Limit: limit.Config{Rate: limit.Per(4, time.Second)}}})
	r.Queue = "q"
	r.Handle(1, batch.Handler(batch.Config{Size: 3, Wait: time.Minute}, func(context.Context, []*message.Message) error { return nil }))
	r.Send("q", "a", "b", "c")
	awaitSeries(t, outcomes, map[string]float64{"batch_size handler q": 3})
	assert.Positive(t, scrape(t, outcomes)["throttled_seconds_total handler q"])
}

func TestLabelsStayBounded(t *testing.T) {
	t.Parallel()
	outcomes := metrics.New(metrics.Config{MaxPairs: 3})
	outcomes.OnOutcome(millpond.Outcome{Kind: delivery.Handled, Handler: "h", Queue: "not UTF-8: \xff"})
	for i := range 50 {
		outcomes.OnOutcome(millpond.Outcome{Kind: delivery.Handled, Handler: "h", Queue: fmt.Sprint("amq.gen-", i)})
	}
	var reporters sync.WaitGroup
	for i := range 50 {
		reporters.Go(func() {
			outcomes.OnOutcome(millpond.Outcome{Kind: delivery.Handled, Handler: "h", Queue: fmt.Sprint("pod-", i)})
			outcomes.OnOutcome(millpond.Outcome{Kind: delivery.Paused, Handler: fmt.Sprint("handler-", i)})
		})
	}
	reporters.Wait()

	series := scrape(t, outcomes)
	assert.Subset(t, series, map[string]float64{"outcomes_total h handled amq.gen": 50, "outcomes_total other handled other": 49})
	assert.LessOrEqual(t, len(series), 4*19, "three pairs and the overflow")
}

func TestAHandledMessageAllocatesNothing(t *testing.T) {
	outcomes := metrics.New(metrics.Config{})
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		outcomes.OnOutcome(millpond.Outcome{Kind: delivery.Handled, Handler: "h", Queue: "q", Duration: time.Millisecond})
	}))
}
