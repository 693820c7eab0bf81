// Package metrics exports a pond's outcomes, its health and the depth of its queues to Prometheus.
//
// [Outcomes] counts what this process does, [Health] gives the state of its subscriptions, and
// [Depths] asks the broker. All are collectors for a registry of yours. alerts.yml, beside this
// file, holds sample alert rules.
package metrics

import (
	"cmp"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// Config bounds the labels of [Outcomes] and [Health]. Its zero value works.
type Config struct {
	// QueueLabel gives the label for a queue's name. Use it to strip what differs from one
	// instance to the next. Nil keeps the name, but for the broker's own: all are "amq.gen".
	QueueLabel func(queue string) string
	// MaxPairs is how many pairs of handler and queue get series of their own, or in [Health]
	// how many queues. Later ones share the label "other". Zero means 200.
	MaxPairs uint
}

func (c Config) withDefaults() Config {
	if c.QueueLabel == nil {
		c.QueueLabel = foldGenerated
	}
	c.MaxPairs = cmp.Or(c.MaxPairs, 200)
	return c
}

// Outcomes is a prometheus.Collector of what a pond reports to [Outcomes.OnOutcome].
type Outcomes struct {
	config                        Config
	outcomes, replays, throttled  *prometheus.CounterVec
	duration, lateness, batchSize *prometheus.HistogramVec
	paused                        *prometheus.GaugeVec

	mu       sync.RWMutex
	series   map[pair]*series
	handlers map[string]bool // those with a gauge of their own
	pauses   map[string]int  // by label; a brake and a store's outage can overlap
}

// New returns a collector that is not yet registered.
func New(config Config) *Outcomes {
	labels := []string{"handler", "queue"}
	return &Outcomes{
		config: config.withDefaults(),
		outcomes: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "millpond_outcomes_total", Help: "Deliveries, by what became of them, outputs that were parked, and times that a key lost its order.",
		}, append(labels, "outcome")),
		replays: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "millpond_replayed_total", Help: "Messages that came back from the dead letters.",
		}, labels),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "millpond_handler_duration_seconds", Help: "Time in the handler, dedup and retries in place included.",
			Buckets: []float64{.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60, 300},
		}, labels),
		lateness: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "millpond_retry_lateness_seconds", Help: "Time from when a waiting message was due to when its handler started.",
			Buckets: []float64{.01, .05, .25, 1, 5, 30, 60, 300, 1800},
		}, labels),
		batchSize: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "millpond_batch_size", Help: "For each message of a batch handler, the size of the call that it was in.",
			Buckets: []float64{1, 2, 5, 10, 25, 50, 100, 250, 1000},
		}, labels),
		throttled: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "millpond_throttled_seconds_total", Help: "Time for which a rate limit has kept calls from a free slot.",
		}, labels),
		paused: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "millpond_handler_paused", Help: "1 while the handler's brake is engaged or one of its stores is down.",
		}, []string{"handler"}),
		series:   map[pair]*series{},
		handlers: map[string]bool{},
		pauses:   map[string]int{},
	}
}

// OnOutcome is for millpond.Config.OnOutcome.
func (o *Outcomes) OnOutcome(outcome delivery.Outcome) {
	switch outcome.Kind {
	case delivery.Paused:
		o.addPauses(outcome.Handler, 1)
		return
	case delivery.Resumed:
		o.addPauses(outcome.Handler, -1)
		return
	}
	s := o.seriesOf(pair{outcome.Handler, o.config.QueueLabel(outcome.Queue)})
	if counter, known := s.outcomes[outcome.Kind]; known {
		counter.Inc()
	}
	if outcome.Batch > 0 {
		s.batchSize().Observe(float64(outcome.Batch))
	}
	if outcome.Throttled > 0 {
		s.throttled().Add(outcome.Throttled.Seconds())
	}
	if outcome.Replayed {
		s.replays.Inc()
	}
	// These mostly never reach the handler, and would make it look fast.
	if outcome.Duration > 0 && outcome.Kind != delivery.Duplicate && outcome.Kind != delivery.PutOff && outcome.Kind != delivery.Cancelled {
		s.duration.Observe(outcome.Duration.Seconds())
	}
	if !outcome.Due.IsZero() && outcome.Kind != delivery.Blocked && outcome.Kind != delivery.Limited { // which start no handler
		s.lateness.Observe(max(0, outcome.Started.Sub(outcome.Due).Seconds())) // clocks differ
	}
}

// Describe implements prometheus.Collector.
func (o *Outcomes) Describe(descs chan<- *prometheus.Desc) {
	for _, vector := range o.vectors() {
		vector.Describe(descs)
	}
}

// Collect implements prometheus.Collector.
func (o *Outcomes) Collect(metrics chan<- prometheus.Metric) {
	for _, vector := range o.vectors() {
		vector.Collect(metrics)
	}
}

func (o *Outcomes) vectors() []prometheus.Collector {
	return []prometheus.Collector{o.outcomes, o.replays, o.duration, o.lateness, o.batchSize, o.throttled, o.paused}
}
