package metrics

import (
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millpond-go/millpond/health"
)

var (
	connectedDesc     = prometheus.NewDesc("millpond_connected", "1 if the pond has a connection to each of its brokers.", nil, nil)
	subscriptionsDesc = prometheus.NewDesc("millpond_subscriptions", "Subscriptions to a queue, by what they are doing.", []string{"queue", "state"}, nil)
	hungDesc          = prometheus.NewDesc("millpond_hung_subscriptions", "Stuck subscriptions with a call that has outlived its timeout, and not only its channel.", []string{"queue"}, nil)
	blockedKeysDesc   = prometheus.NewDesc("millpond_blocked_keys", "Keys of an ordered queue whose messages wait. 0 on all instances but its owner.", []string{"queue"}, nil)
	blockedAgeDesc    = prometheus.NewDesc("millpond_oldest_blocked_key_age_seconds", "Time since the oldest of those keys was blocked.", []string{"queue"}, nil)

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
	descs <- hungDesc
	descs <- blockedKeysDesc
	descs <- blockedAgeDesc
}

// Collect implements prometheus.Collector.
func (h *Health) Collect(metrics chan<- prometheus.Metric) {
	report, connected := h.report(), 0.0
	if report.Connected {
		connected = 1
	}
	metrics <- prometheus.MustNewConstMetric(connectedDesc, prometheus.GaugeValue, connected)
	for queue, q := range h.count(report.Subscriptions) {
		for _, state := range states {
			metrics <- prometheus.MustNewConstMetric(subscriptionsDesc, prometheus.GaugeValue, q.inState[state], queue, string(state))
		}
		metrics <- prometheus.MustNewConstMetric(hungDesc, prometheus.GaugeValue, q.hung, queue)
		metrics <- prometheus.MustNewConstMetric(blockedKeysDesc, prometheus.GaugeValue, q.blockedKeys, queue)
		metrics <- prometheus.MustNewConstMetric(blockedAgeDesc, prometheus.GaugeValue, q.blockedFor.Seconds(), queue)
	}
}

type queueHealth struct {
	inState           map[health.State]float64
	hung, blockedKeys float64
	blockedFor        time.Duration
}

// count adds up the subscriptions that share a label, since a repeated series would fail the whole scrape.
func (h *Health) count(subscriptions []health.Subscription) map[string]*queueHealth {
	h.mu.Lock()
	defer h.mu.Unlock()
	queues := map[string]*queueHealth{}
	for _, s := range subscriptions {
		name := admit(h.queues, label(h.config.QueueLabel(s.Queue)), h.config.MaxPairs)
		if queues[name] == nil {
			queues[name] = &queueHealth{inState: map[health.State]float64{}}
		}
		q := queues[name]
		q.inState[s.State]++
		if errors.Is(s.Err, health.ErrHung) {
			q.hung++
		}
		if s.BlockedKeys > 0 {
			q.blockedKeys, q.blockedFor = q.blockedKeys+float64(s.BlockedKeys), max(q.blockedFor, time.Since(s.BlockedSince))
		}
	}
	return queues
}
