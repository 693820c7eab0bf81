// Package metrics exports a pond's outcomes, and the depth of its queues, to Prometheus.
//
// [Outcomes] counts what this process does, and [Depths] asks the broker. Both are
// collectors for a registry of yours. alerts.yml, beside this file, holds sample alert rules.
package metrics

import (
	"cmp"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// Config bounds the labels of [Outcomes]. Its zero value works.
type Config struct {
	// QueueLabel gives the label for a queue's name. Use it to strip what differs from one
	// instance to the next. Nil keeps the name, but for the broker's own: all are "amq.gen".
	QueueLabel func(queue string) string
	// MaxPairs is how many pairs of handler and queue get series of their own. Later ones
	// share the label "other". Zero means 200.
	MaxPairs uint
}

// Outcomes is a prometheus.Collector of what a pond reports to [Outcomes.OnOutcome].
type Outcomes struct {
	config             Config
	outcomes, replays  *prometheus.CounterVec
	duration, lateness *prometheus.HistogramVec
	paused             *prometheus.GaugeVec

	mu     sync.RWMutex
	series map[pair]*series
	brakes map[string]bool // the handlers with a gauge of their own
}

// New returns a collector that is not yet registered.
func New(config Config) *Outcomes {
	if config.QueueLabel == nil {
		config.QueueLabel = foldGenerated
	}
	config.MaxPairs = cmp.Or(config.MaxPairs, 200)
	labels := []string{"handler", "queue"}
	return &Outcomes{
		config: config,
		outcomes: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "millpond_outcomes_total", Help: "Deliveries, by what became of them.",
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
		paused: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "millpond_handler_paused", Help: "1 while the handler's brake is closed, by an outage or by hand.",
		}, []string{"handler"}),
		series: map[pair]*series{},
		brakes: map[string]bool{},
	}
}

// OnOutcome is for millpond.Config.OnOutcome.
func (o *Outcomes) OnOutcome(outcome delivery.Outcome) {
	switch outcome.Kind {
	case delivery.Paused:
		o.brake(outcome.Handler).Inc()
		return
	case delivery.Resumed:
		o.brake(outcome.Handler).Dec()
		return
	}
	s := o.seriesOf(pair{outcome.Handler, o.config.QueueLabel(outcome.Queue)})
	if counter, known := s.outcomes[outcome.Kind]; known {
		counter.Inc()
	}
	if outcome.Replayed {
		s.replays.Inc()
	}
	// These two mostly never reach the handler, and would make it look fast.
	if outcome.Duration > 0 && outcome.Kind != delivery.Duplicate && outcome.Kind != delivery.PutOff {
		s.duration.Observe(outcome.Duration.Seconds())
	}
	if !outcome.Due.IsZero() {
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
	return []prometheus.Collector{o.outcomes, o.replays, o.duration, o.lateness, o.paused}
}
