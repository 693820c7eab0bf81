package metrics

import (
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millpond-go/millpond/middleware/delivery"
)

const overflow = "other"

var kinds = []delivery.Kind{
	delivery.Handled, delivery.Retried, delivery.Snoozed, delivery.PutOff, delivery.Duplicate,
	delivery.Parked, delivery.Discarded, delivery.Rejected, delivery.Requeued, delivery.Interrupted,
	delivery.OutputParked, delivery.Cancelled, delivery.Blocked, delivery.Limited, delivery.OrderLost,
}

type pair struct{ handler, queue string }

// series holds one pair's metrics, so that a delivery costs one look-up.
type series struct {
	outcomes           map[delivery.Kind]prometheus.Counter
	replays            prometheus.Counter
	duration, lateness prometheus.Observer
	// Most handlers have neither batches nor a rate, so these appear when they are first used.
	batchSize func() prometheus.Observer
	throttled func() prometheus.Counter
}

func (o *Outcomes) seriesOf(p pair) *series {
	o.mu.RLock()
	p = o.bound(p)
	s := o.series[p]
	o.mu.RUnlock()
	if s != nil {
		return s
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if p = o.bound(p); o.series[p] == nil {
		o.series[p] = o.newSeries(label(p.handler), label(p.queue))
		o.addPausesLocked(p.handler, 0)
	}
	return o.series[p]
}

// bound needs o.mu.
func (o *Outcomes) bound(p pair) pair {
	if uint(len(o.series)) >= o.config.MaxPairs && o.series[p] == nil {
		return pair{overflow, overflow}
	}
	return p
}

// newSeries starts every counter at zero, or increase() would miss the first parking.
func (o *Outcomes) newSeries(handler, queue string) *series {
	s := &series{
		outcomes: map[delivery.Kind]prometheus.Counter{},
		replays:  o.replays.WithLabelValues(handler, queue),
		duration: o.duration.WithLabelValues(handler, queue),
		lateness: o.lateness.WithLabelValues(handler, queue),

		batchSize: sync.OnceValue(func() prometheus.Observer { return o.batchSize.WithLabelValues(handler, queue) }),
		throttled: sync.OnceValue(func() prometheus.Counter { return o.throttled.WithLabelValues(handler, queue) }),
	}
	for _, kind := range kinds {
		s.outcomes[kind] = o.outcomes.WithLabelValues(handler, queue, string(kind))
	}
	return s
}

// addPauses goes by handler alone: one that is paused before its first delivery has no queue yet.
func (o *Outcomes) addPauses(handler string, n int) {
	if handler == "" {
		return // a whole queue is paused, which [Health] shows
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.addPausesLocked(handler, n)
}

func (o *Outcomes) addPausesLocked(handler string, n int) {
	handler = admit(o.handlers, label(handler), o.config.MaxPairs)
	o.pauses[handler] += n
	o.paused.WithLabelValues(handler).Set(float64(min(o.pauses[handler], 1)))
}

// admit returns name if it is among the first limit that known has been given, and else the shared label.
func admit(known map[string]bool, name string, limit uint) string {
	if uint(len(known)) >= limit && !known[name] {
		return overflow
	}
	known[name] = true
	return name
}

func foldGenerated(queue string) string {
	if strings.HasPrefix(queue, "amq.gen-") {
		return "amq.gen"
	}
	return queue
}

// label makes a name valid UTF-8, without which the client panics.
func label(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }
