package scheduler

import (
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// A middleware such as InstantAck, in front of ours, acks a message before it is handled. The
// router then gives no sign of when it is done with the message, so we wait a while for what
// may follow: first in the handler's slot, since it usually follows at once, and then outside it.
const (
	waitInSlot      = 2 * time.Millisecond
	waitOutsideSlot = time.Second
)

// awaitEntry follows an ack that came before any middleware of ours. It needs d.mu.
func (d *Delivery) awaitEntry(freeSlot func()) {
	sub := d.Subscription
	if sub.acksAreFinal.Load() {
		return
	}
	if !d.waitBriefly(func() bool { return d.state == offered }, freeSlot) && len(sub.boundSteps()) == 0 {
		sub.acksAreFinal.Store(true) // the handler has no middleware of ours
	}
}

// awaitOutputs stands in for the router's Nack, which an early ack has disabled. It needs d.mu.
func (d *Delivery) awaitOutputs(freeSlot func()) {
	d.waitBriefly(func() bool { return d.outputs.topic != "" && !d.outputs.taken }, freeSlot)
	d.waitWhile(func() bool { return d.outputs.publishing > 0 || d.isRunning() }, 0)
}

func (d *Delivery) waitBriefly(condition func() bool, freeSlot func()) bool {
	if d.waitWhile(condition, waitInSlot) {
		return true
	}
	freeSlot()
	return d.waitWhile(condition, waitOutsideSlot)
}

// takeSlotAgain keeps a message that gave up its slot while it waited from running beside the next.
func (h *held) takeSlotAgain() error {
	s := h.session.scheduler
	s.mu.Lock()
	inSlot := h.inSlot
	s.mu.Unlock()
	if inSlot {
		return nil
	}
	err := s.reserveSlot(s.fetchCtx)
	s.update(func() { h.inSlot = err == nil })
	return err
}

// enterLate returns a running delivery in place of one that is over, or nil if the message
// is not to be handled now because it has a copy or returns to its queue.
func (d *Delivery) enterLate(msg *message.Message) *Delivery {
	if o, ok := d.settler.(*observed); ok {
		return o.again(d, msg)
	}
	if d.msg != nil || !isClosed(d.acked) {
		return nil
	}
	d.Subscription.acksAreFinal.Store(false)
	d.Subscription.Log().Error("a message was acked long before Millpond's middleware saw it, and a crash now would lose it; add InstantAck after Millpond's middleware, or remove it")
	return (&observed{CopyCtx: d.Subscription.scheduler.group.openCtx}).again(d, msg)
}
