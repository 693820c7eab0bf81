package scheduler

import (
	"errors"
	"time"

	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// An early copy waits here for up to this long. That covers clocks that differ, and keeps a
// delay queue that lets everything straight through from spinning.
const maxWaitInMemory = time.Second

var errEarly = errors.New("it came back early, as when a broker policy gives its delay queue a shorter TTL or a length limit")

// earlyBy is zero for a time that no copy of ours can have.
func (d *Delivery) earlyBy() time.Duration {
	if d.Record.Due.IsZero() || time.Until(d.Record.Due) > span.Max {
		return 0
	}
	return time.Until(d.Record.Due)
}

// AwaitDue waits a moment for a copy that has left its delay queue, and reports whether it is due.
func (d *Delivery) AwaitDue() bool {
	time.Sleep(min(d.earlyBy(), maxWaitInMemory))
	return d.earlyBy() <= 0
}

// PutBack sends an early copy to wait out the rest of its delay.
func (d *Delivery) PutBack() error {
	return d.Delay(delivery.PutOff, errEarly, Wait{Delay: max(d.earlyBy(), time.Millisecond)}, d.Record)
}

// holdUntilDue needs s.mu.
func (s *scheduler) holdUntilDue(h *held) {
	s.started[h] = struct{}{}
	s.markAwaitingAck(h, time.Now())
	go func() {
		if h.AwaitDue() {
			s.update(func() { s.requeue(h) })
		} else {
			s.settle(h, h.PutBack())
		}
	}()
}
