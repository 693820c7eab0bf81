package scheduler

import (
	"errors"
	"time"
)

// A quorum queue drops a message that has been returned too often, so one that nears that limit is
// copied. Where no copy can be made, the subscription does not fetch it again for the time being.

const maxHoldOff = time.Minute

var errNearLimit = errors.New("lost connections have brought a message near its queue's delivery limit")

// mustCopy is false of one that has no room for a copy's headers.
func (h *held) mustCopy() bool { return h.atRisk > 0 && h.divert != nil }

// noteUncopied follows a delivery that returns to its queue. The more often a connection has ended
// before the copy was made, the longer the next must last before it fetches. It needs s.mu.
func (s *scheduler) noteUncopied(h *held) {
	if h.atRisk > 0 {
		s.holdOff = max(s.holdOff, min(time.Second<<min(h.atRisk-1, 16), maxHoldOff))
	}
}

// risksDeliveryLimit reports that no consumer may start yet. It needs s.mu.
func (s *scheduler) risksDeliveryLimit() bool {
	if s.session == nil || s.session.consumer != nil {
		return false
	}
	for h := range s.started {
		if h.atRisk > 0 && h.session != s.session { // it waits for an earlier call, of which a copy would be a repeat
			return true
		}
	}
	return time.Since(s.session.opened) < s.holdOff
}
