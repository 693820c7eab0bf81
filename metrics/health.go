package metrics

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millpond-go/millpond/health"
)

var (
	connectedDesc     = prometheus.NewDesc("millpond_connected", "1 if the pond has a connection to each of its brokers.", nil, nil)
	subscriptionsDesc = prometheus.NewDesc("millpond_subscriptions", "Subscriptions to a queue, by what they are doing.", []string{"queue", "state"}, nil)

	states = []health.State{health.Consuming, health.StandingBy, health.Paused, health.Reconnecting, health.Stuck}
)

// Health is a prometheus.Collector of the state of a pond's subscriptions. It asks the broker nothing.
//
// It has no label for the handler, whose name is unknown until its first delivery.
type Health struct {
	report func() health.Report
	config Config

	mu     sync.Mutex
	queues map[string]bool // those that have ever had series of their own
}

// NewHealth returns a collector that is not yet registered. Give it a pond's Health method.
func NewHealth(report func() health.Report, config Config) *Health {
	return &Health{report: report, config: config.withDefaults(), queues: map[string]bool{}}
}

// Describe implements prometheus.Collector.
func (h *Health) Describe(descs chan<- *prometheus.Desc) {
	descs <- connectedDesc
	descs <- subscriptionsDesc
}

// Collect implements prometheus.Collector.
func (h *Health) Collect(metrics chan<- prometheus.Metric) {
	report, connected := h.report(), 0.0
	if report.Connected {
		connected = 1
	}
	metrics <- prometheus.MustNewConstMetric(connectedDesc, prometheus.GaugeValue, connected)
	for queue, counts := range h.count(report.Subscriptions) {
		for _, state := range states {
			metrics <- prometheus.MustNewConstMetric(subscriptionsDesc, prometheus.GaugeValue, counts[state], queue, string(state))
		}
	}
}

// count adds up the subscriptions that share a label, since a repeated series would fail the whole scrape.
func (h *Health) count(subscriptions []health.Subscription) map[string]map[health.State]float64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	counts := map[string]map[health.State]float64{}
	for _, s := range subscriptions {
		queue := admit(h.queues, label(h.config.QueueLabel(s.Queue)), h.config.MaxPairs)
		if counts[queue] == nil {
			counts[queue] = map[health.State]float64{}
		}
		counts[queue][s.State]++
	}
	return counts
}
