package scheduler

import (
	"cmp"
	"errors"
	"time"
)

// verdictGrace is how long the router has to ack once the handler's context has been cancelled.
const verdictGrace = time.Second

// awaitVerdict returns how the message ended, once the router has acked or nacked it and no
// middleware of ours is running. After giveUp it does not wait long for the router.
func (d *Delivery) awaitVerdict(giveUp <-chan struct{}, freeSlot func()) error {
	select {
	case <-d.acked:
	case <-d.nacked:
	case <-giveUp:
		d.mu.Lock()
		d.waitWhile(d.isRunning, 0)
		d.mu.Unlock()
		select {
		case <-d.acked:
		case <-d.nacked:
		case <-time.After(verdictGrace):
		}
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.state == offered && isClosed(d.acked) {
		d.awaitEntry(freeSlot)
	}
	d.waitWhile(d.isRunning, 0)
	if d.state == returned && d.ackedEarly {
		d.awaitOutputs(freeSlot)
	}
	switch {
	case d.state == settled:
		return errAlreadySettled
	case isClosed(d.nacked):
		d.state = settled
		return cmp.Or(d.result, d.outputs.failure(), errNackedOutside)
	case !isClosed(d.acked):
		d.state = abandoned
		return ErrInterrupted
	}
	d.state = settled
	if d.ackedEarly || errors.Is(d.result, ErrInterrupted) {
		return cmp.Or(d.result, d.outputs.err)
	}
	return nil // any error has been dealt with by an outer middleware
}

// errAlreadySettled is for the watcher of an observed delivery whose call was repeated.
var errAlreadySettled = errors.New("already settled")

func (d *Delivery) isRunning() bool { return d.state == running }

// leave ends a pass through the middlewares.
func (d *Delivery) leave(next state) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.setState(next)
}

// setState needs d.mu.
func (d *Delivery) setState(next state) {
	d.state = next
	d.notify()
}

// notify needs d.mu.
func (d *Delivery) notify() {
	if d.changed != nil {
		close(d.changed)
		d.changed = nil
	}
}

// waitWhile reports whether the condition ended within limit, where zero is no limit.
// It needs d.mu, and releases it while it waits.
func (d *Delivery) waitWhile(condition func() bool, limit time.Duration) bool {
	var expired <-chan time.Time
	for condition() {
		if limit > 0 && expired == nil {
			expired = time.After(limit)
		}
		changed := make(chan struct{})
		d.changed = changed
		d.mu.Unlock()
		select {
		case <-changed:
			d.mu.Lock()
		case <-expired:
			d.mu.Lock()
			return !condition()
		}
	}
	return true
}
