package metrics

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/internal/watch"
)

var (
	upDesc      = prometheus.NewDesc("millpond_depth_up", "1 if the work queue exists, and its DLQ and tiers gave their counts.", []string{"queue"}, nil)
	waitingDesc = prometheus.NewDesc("millpond_waiting_messages", `Messages that wait for a retry. The delay is a tier's, or "other" for one that no policy lists.`, []string{"queue", "delay"}, nil)
	heldDesc    = prometheus.NewDesc("millpond_held_messages", "Messages that are due, but whose work queue is missing or full.", []string{"queue"}, nil)
	parkedDesc  = prometheus.NewDesc("millpond_parked_messages", "Messages in the dead-letter queue or table.", []string{"queue"}, nil)
	harmDesc    = prometheus.NewDesc("millpond_harmful_policies", "Broker policies that can lose messages in the queues that serve a work queue.", []string{"queue"}, nil)
)

// DepthConfig sets up [Depths].
type DepthConfig struct {
	// Queues are the work queues to report. Empty means all that the management API finds.
	Queues []string
	// MaxAge is how long scrapes share one answer from the broker. Zero means 10s.
	MaxAge time.Duration
	// Timeout is the longest that a scrape waits for the broker. Zero means 3s.
	Timeout time.Duration
	// Logger hears when counting starts to fail. Nil means slog.Default().
	Logger *slog.Logger
}

// Depths is a prometheus.Collector of how many messages wait and are parked. It reads no
// message. While the broker does not answer it reports millpond_depth_up 0 and no counts.
// A count that is unknown is left out, and never given as 0.
type Depths struct {
	config  DepthConfig
	watcher *watch.Watcher
	failing atomic.Bool
}

// NewDepths returns a collector that is not yet registered. Give client the management
// API's URL if you can: without it, held messages are unseen and a new tier may take five minutes to show.
func NewDepths(client *deadletter.Client, config DepthConfig) *Depths {
	config.Queues = slices.Compact(slices.Sorted(slices.Values(config.Queues))) // a repeat would fail the whole scrape
	config.Timeout = cmp.Or(config.Timeout, 3*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return &Depths{config: config, watcher: &watch.Watcher{
		Client: client, Queues: config.Queues, MaxAge: cmp.Or(config.MaxAge, 10*time.Second),
	}}
}

// Describe implements prometheus.Collector.
func (d *Depths) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{upDesc, waitingDesc, heldDesc, parkedDesc, harmDesc} {
		descs <- desc
	}
}

// Collect implements prometheus.Collector.
func (d *Depths) Collect(metrics chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, queue string, more ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), append([]string{label(queue)}, more...)...)
	}
	ctx, cancel := context.WithTimeout(context.Background(), d.config.Timeout)
	defer cancel()
	status, err := d.watcher.Status(ctx)
	if wasFailing := d.failing.Swap(err != nil); err != nil {
		if !wasFailing {
			d.config.Logger.Warn("millpond: cannot count messages for metrics", "error", err)
		}
		for _, queue := range d.config.Queues {
			gauge(upDesc, 0, queue)
		}
		if len(d.config.Queues) == 0 {
			gauge(upDesc, 0, "")
		}
		return
	}
	for _, queue := range status.Queues {
		up := 0
		if queue.Exists && !queue.DLQ.Unknown && !queue.WaitingUnknown() {
			up = 1
		}
		gauge(upDesc, up, queue.Name)
		if !queue.DLQ.Unknown {
			gauge(parkedDesc, queue.Parked(), queue.Name)
		}
		if !status.Partial && !queue.HeldBackUnknown() {
			gauge(heldDesc, queue.HeldBack(), queue.Name)
		}
		waiting := map[time.Duration]int{} // priorities share a series
		for _, tier := range queue.Tiers {
			waiting[tier.Delay] += tier.Messages
		}
		for _, tier := range queue.Tiers {
			if tier.Unknown {
				delete(waiting, tier.Delay)
			}
		}
		for delay, n := range waiting {
			gauge(waitingDesc, n, queue.Name, span.Format(delay))
		}
		if rungs := (deadletter.QueueStatus{Rungs: queue.Rungs}); len(queue.Rungs) > 0 && !rungs.WaitingUnknown() {
			gauge(waitingDesc, rungs.Waiting(), queue.Name, "other")
		}
	}
	for queue, n := range harmfulPolicies(status, d.watcher.Client.CatchAll()) {
		gauge(harmDesc, n, queue)
	}
}

// harmfulPolicies counts by work queue, and under the name shared for the ladder and the catch-all.
func harmfulPolicies(status deadletter.Status, shared string) map[string]int {
	if status.Partial {
		return nil
	}
	counts := map[string]int{shared: 0}
	for _, queue := range status.Queues {
		counts[queue.Name] = 0
	}
	if status.Harm != nil {
		for _, policy := range status.Harm.Policies {
			counts[policy.WorkQueue]++
		}
	}
	return counts
}
