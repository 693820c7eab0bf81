package rabbitmq

import (
	"slices"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const (
	// ackLinger is how long acks wait behind an open delivery that is not moving.
	ackLinger = 25 * time.Millisecond
	ackBatch  = 128
)

// acker coalesces one channel's acks. One multiple-ack covers all below the oldest open
// delivery. Those above it wait a moment for it, since the broker pays for each frame, and
// are then acked singly, so that a slow message holds back none.
// A failed ack needs no handling: the channel is gone, and the broker delivers again.
type acker struct {
	channel amqp091.Acknowledger

	mu sync.Mutex
	// spare is how many acks can wait without starving the handlers of prefetch.
	spare        int
	prefetch     int // of the present consumer, whose first delivery comes after tag before
	before, last uint64
	suspended    bool
	givenBack    []uint64
	open         []uint64 // delivered and not settled, ascending
	ready        []uint64 // settled and not yet acked
	fresh        int      // settled since the last try at sending
	timed        bool
}

func (a *acker) startConsumer(prefetch, concurrency int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.prefetch, a.before, a.spare = prefetch, a.last, (prefetch-concurrency)*3/4
}

// track opens every tag up to this one, so that no multiple-ack covers a delivery that has not been seen.
func (a *acker) track(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for ; a.last < tag; a.last++ {
		a.open = append(a.open, a.last+1)
	}
}

// suspend holds acks back until resume, and reports whether the consumer's prefetch is used up.
func (a *acker) suspend() (full bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.suspended = true
	unacked := 0
	for _, tag := range slices.Concat(a.open, a.ready) {
		if tag > a.before {
			unacked++
		}
	}
	return unacked >= a.prefetch
}

func (a *acker) resume() {
	a.mu.Lock()
	a.suspended = false
	a.mu.Unlock()
	a.flush()
}

func (a *acker) giveBack(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.givenBack = append(a.givenBack, tag)
}

func (a *acker) requeueGivenBack() {
	a.mu.Lock()
	defer a.mu.Unlock()
	slices.Sort(a.givenBack)
	for _, tag := range a.givenBack {
		_ = a.channel.Nack(tag, false, true)
		a.close(tag)
	}
	a.givenBack = nil
}

func (a *acker) ack(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.close(tag) {
		return
	}
	a.ready = append(a.ready, tag)
	if a.fresh++; a.suspended {
		return
	}
	if len(a.ready) >= a.spare || len(a.open) == 0 || a.fresh >= min(ackBatch, a.spare/2) {
		a.sendCovered()
		if len(a.ready) >= a.spare-a.spare/8 {
			a.sendRest()
		}
	}
	a.linger()
}

// linger needs a.mu.
func (a *acker) linger() {
	if a.timed || len(a.ready) == 0 {
		return
	}
	a.timed = true
	waitingOn := a.open[0]
	time.AfterFunc(ackLinger, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.timed = false; a.suspended {
			return
		}
		if a.sendCovered(); len(a.open) > 0 && a.open[0] == waitingOn {
			a.sendRest()
		}
		a.linger()
	})
}

func (a *acker) reject(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	_ = a.channel.Reject(tag, false)
	a.close(tag)
}

func (a *acker) flush() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.suspended {
		a.sendCovered()
		a.sendRest()
	}
}

func (a *acker) close(tag uint64) (wasOpen bool) {
	i, wasOpen := slices.BinarySearch(a.open, tag)
	if wasOpen {
		copy(a.open[1:], a.open[:i]) // it is usually near the front
		a.open = a.open[1:]
	}
	return wasOpen
}

func (a *acker) sendCovered() {
	a.fresh = 0
	var covered uint64
	a.ready = slices.DeleteFunc(a.ready, func(tag uint64) bool {
		if len(a.open) > 0 && tag > a.open[0] {
			return false
		}
		covered = max(covered, tag)
		return true
	})
	if covered > 0 {
		_ = a.channel.Ack(covered, true)
	}
}

func (a *acker) sendRest() {
	for _, tag := range a.ready {
		_ = a.channel.Ack(tag, false)
	}
	a.ready = a.ready[:0]
}
