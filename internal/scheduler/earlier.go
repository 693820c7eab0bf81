package scheduler

import (
	"errors"
	"maps"
	"time"
)

const (
	maxEarlierCalls = 50_000
	keepFailures    = time.Hour
	// A job that outlasts the consumer timeout may visit other instances before it comes back.
	keepUnacked = 24 * time.Hour
	// An ack that was sent this shortly before the channel ended may not have arrived.
	ackInDoubt = 750 * time.Millisecond
	// A connection that falls silent is given up only after some heartbeats.
	ackInDoubtIfSilent = time.Minute
	maxAcksInDoubt     = 4096
	// What only its timing ties to a redelivery is kept this long into the next session.
	keepJustBefore = 5 * time.Second
)

var (
	errNotHandled     = errors.New("not handled")
	errAlreadyHandled = errors.New("this process has just dealt with it, but the ack did not reach the broker")
)

// earlierCall is what became of a delivery that the broker delivers again.
type earlierCall struct {
	running bool
	// failure is nil if the message needs only its ack, and errNotHandled if it needs another call.
	failure error
	// redelivery waits for a running call.
	redelivery *held
	expires    time.Time
}

// earlierCalls holds them by fingerprint. Each answers for one redelivery, so that of two
// identical messages only as many are skipped as were handled.
type earlierCalls map[uint64][]*earlierCall

func (e *earlierCalls) add(fingerprint uint64, call *earlierCall, keep time.Duration) {
	now := time.Now()
	if len(*e) >= maxEarlierCalls {
		maps.DeleteFunc(*e, func(_ uint64, calls []*earlierCall) bool { return now.After(calls[len(calls)-1].expires) })
	}
	if *e == nil || len(*e) >= maxEarlierCalls {
		*e = earlierCalls{} // other instances took those
	}
	call.expires = now.Add(keep)
	(*e)[fingerprint] = append((*e)[fingerprint], call)
}

func (e earlierCalls) take(fingerprint uint64) *earlierCall {
	for calls := e[fingerprint]; len(calls) > 0; {
		call := calls[0]
		if calls = calls[1:]; len(calls) > 0 {
			e[fingerprint] = calls
		} else {
			delete(e, fingerprint)
		}
		if call.running || time.Now().Before(call.expires) {
			return call
		}
	}
	return nil
}

type sentAck struct {
	fingerprint uint64
	at          time.Time
}

// noteAck needs s.mu.
func (session *Session) noteAck(h *held) {
	if !h.hasID { // nothing would tell its redelivery from that of an identical message
		return
	}
	ack := sentAck{h.Fingerprint, time.Now()}
	if len(session.acks) < maxAcksInDoubt {
		session.acks = append(session.acks, ack)
	} else {
		session.acks[session.ackCount%maxAcksInDoubt] = ack
	}
	session.ackCount++
}

// rememberUnacked notes what a lost session has handled or is handling. It needs s.mu.
func (s *scheduler) rememberUnacked(lost *Session, cause error) {
	inDoubt := ackInDoubt
	if errors.Is(cause, ErrSilent) {
		inDoubt = ackInDoubtIfSilent
	}
	unsettled := map[uint64]bool{}
	for _, h := range s.waiting() {
		if unsettled[h.Fingerprint] = true; h.session != lost { // it is still being prepared
			continue
		}
		if h.key != "" && h.place.key == nil {
			lost.noteRepeat(h)
		}
		// With a ticket, its earlier ack may have meant only that a copy was made.
		if h.earlier != nil && h.hasID && h.place.number == 0 && h.Record.Ticket == "" {
			s.earlier.add(h.Fingerprint, h.earlier, keepUnacked)
		}
	}
	for h := range s.started {
		if h.session != lost {
			continue
		}
		call := h.earlier // of one that waits for its turn, which is still its latest
		if call == nil || h.place.key == nil || h.place.number > 0 {
			h.remembered = &earlierCall{running: true}
			call = h.remembered
		}
		if unsettled[h.Fingerprint] = true; h.hasID {
			s.earlier.add(h.Fingerprint, call, keepUnacked)
		} else {
			s.justBefore.add(h.Fingerprint, call, keepUnacked)
		}
	}
	for _, ack := range lost.acks {
		if time.Since(ack.at) < inDoubt && !unsettled[ack.fingerprint] {
			s.justBefore.add(ack.fingerprint, &earlierCall{}, keepUnacked)
		}
	}
	lost.acks = nil
}

// earlierCallOf returns nil unless this process has had the message before. It needs s.mu.
//
// A message with no ID, or one whose ack may well have arrived, could be mistaken for an equal
// message. So it is looked for only among the redeliveries with which the next session begins.
func (s *scheduler) earlierCallOf(h *held) *earlierCall {
	if s.justBefore != nil && (!h.Redelivered || time.Now().After(s.justBeforeUntil)) {
		s.justBefore = nil
	}
	if !h.Redelivered {
		return nil
	}
	if call := s.earlier.take(h.Fingerprint); call != nil {
		return call
	}
	return s.justBefore.take(h.Fingerprint)
}

// completeEarlierCall gives the result of a call that outlived its session. It needs s.mu.
func (s *scheduler) completeEarlierCall(h *held, acked bool) {
	call := h.remembered
	switch call.running = false; {
	case acked:
	case (h.Redelivered || h.Record.Suspicions > 0) && h.failure != nil:
		// Once, the lost connection may be to blame. A job that always outlasts it must still run out of retries.
		call.failure = h.failure
	default:
		call.failure = errNotHandled
	}
	if h := call.redelivery; h != nil {
		call.redelivery = nil
		s.admitAfter(call, h)
	}
}
