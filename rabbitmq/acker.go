package rabbitmq

import (
	"slices"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// ackLinger is the longest that an ack waits for company, which it does only while other
// deliveries are in hand.
const ackLinger = 4 * time.Millisecond

// acker coalesces one channel's acks. One multiple-ack covers all below the oldest open
// delivery; those above it are acked singly, so a slow message holds back none.
// A failed ack needs no handling: the channel is gone, and the broker delivers again.
type acker struct {
	channel amqp091.Acknowledger
	batch   int

	mu    sync.Mutex
	open  []uint64 // delivered and not settled, ascending
	ready []uint64 // settled and not yet acked
	timer *time.Timer
}

// track must see every delivery of the channel, in order.
func (a *acker) track(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.open = append(a.open, tag)
}

func (a *acker) ack(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.close(tag) {
		return
	}
	a.ready = append(a.ready, tag)
	if len(a.ready) >= a.batch || len(a.open) == 0 {
		a.send(a.batch)
	}
	if len(a.ready) > 0 && a.timer == nil {
		a.timer = time.AfterFunc(ackLinger, a.flush)
	}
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
	a.timer = nil
	a.send(0)
}

func (a *acker) close(tag uint64) (wasOpen bool) {
	i, wasOpen := slices.BinarySearch(a.open, tag)
	if wasOpen {
		a.open = slices.Delete(a.open, i, i+1)
	}
	return wasOpen
}

// send acks what one frame can cover, and the rest too if there are at least enough of them.
func (a *acker) send(enough int) {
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
	if len(a.ready) >= enough {
		for _, tag := range a.ready {
			_ = a.channel.Ack(tag, false)
		}
		a.ready = a.ready[:0]
	}
}
