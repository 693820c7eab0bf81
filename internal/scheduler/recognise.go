package scheduler

import (
	"errors"

	"github.com/millpond-go/millpond/internal/ticket"
)

// These tell what a delivery is to its key: a new message, one with a ticket, or a repeat.

var errUnknownTicket = errors.New("its ticket was given up, or the order store has lost it, so it goes on as a new message")

// numberOf returns the number of a delivery's ticket, or zero if it counts as a new message.
func (k *keyState) numberOf(h *held) uint64 {
	b, t := k.book, ticket.Parse(h.Record.Ticket)
	switch {
	case b == nil || h.consumer == nil: // a suspect comes from another queue
	case !h.Redelivered:
		for _, n := range b.EndRedeliveries() {
			if !k.sequencer.scheduler.Quorum { // a classic queue delivers before it has written, so a crash can lose what it has not confirmed
				k.giveUp(n, n)
			}
		}
		b.ForgetAcked(h.arrived)
	default: // even one that has a ticket may have been given another
		h.place.number = b.Recall(h.Fingerprint)
	}
	switch h.place.issued = h.place.number > 0; {
	case h.place.issued && !h.hasID:
		b.MayBeShared = true
		k.changed()
	case h.place.issued:
	case b.Knows(t):
		h.place.number = t.Number
	case t.Number > 0 && h.Record.Replayed.IsZero() && !h.MovedBack:
		k.reportLost(errUnknownTicket)
	}
	return k.checkNumber(h)
}

// checkNumber takes away a ticket that has been given up, or that may have been handled for another message.
func (k *keyState) checkNumber(h *held) uint64 {
	b, n := k.book, h.place.number
	if n > 0 && b.Ticket(n).Number > 0 && (n >= b.Next || h.hasID || !b.MayBeShared) {
		return n
	}
	if h.place.issued {
		b.Acked(n) // it is not awaited under this number
	}
	h.place, h.Record.Ticket = place{key: k}, ""
	return 0
}

// noteRepeat has a redelivery run again, though it was handled, once an earlier one of its key must.
func (session *Session) noteRepeat(h *held) {
	switch call := h.earlier; {
	case !h.Redelivered || h.Record.Ticket != "":
	case call == nil || !call.running && call.failure != nil:
		session.repeating[h.key] = struct{}{}
	default:
		if _, repeats := session.repeating[h.key]; repeats {
			h.earlier = nil
		}
	}
}
