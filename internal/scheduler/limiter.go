package scheduler

import (
	"maps"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const (
	// One request reserves the starts of about this long.
	reserveFor = 50 * time.Millisecond
	// A queue whose next start is further off than this gives its messages back until then.
	releaseIfNextAfter = time.Minute
)

// limiter keeps a [Limit] between the line and the slots. Under a rate for the whole queue the
// line waits. Under one for each key it goes on, and a key's messages wait in its bucket if their
// starts are near, and else in the broker. The scheduler's lock guards it.
type limiter struct {
	*Limit
	scheduler *scheduler

	buckets   map[string]*bucket
	sweepAt   int
	lacking   map[*bucket]struct{} // those with more messages than starts
	due       []*bucket            // those whose first message may start
	unasked   int                  // messages that have been put in buckets since the last answer
	reserving bool

	heldSince time.Time // of the line
	released  bool      // its messages, until its next start
}

type bucket struct {
	key     string
	starts  []time.Time
	waiting []*held
	timer   *time.Timer
	isDue   bool
	// Until askAt there is no start within the horizon. The last message to be sent away returns at lastReturn.
	askAt, lastReturn time.Time
}

func (s *scheduler) beginLimit(l *Limit) {
	if s.limiter != nil {
		return
	}
	s.limiter = &limiter{Limit: l, scheduler: s, buckets: map[string]*bucket{}, lacking: map[*bucket]struct{}{}}
	if s.sub.limit.Store(l); l.Key != nil && s.Consumer == Replaceable && !s.ExactPrefetch {
		s.Prefetch = 0 // so that other keys can pass one that is over its rate
	}
	wake(s.wakeWindow)
}

// holdsLine reports a rate for the whole queue. A nil limiter has none.
func (l *limiter) holdsLine() bool { return l != nil && l.Key == nil }

func (l *limiter) startsWithin(d time.Duration) int { return int(d/l.Interval) + 1 }

func (l *limiter) bucket(key string) *bucket {
	b := l.buckets[key]
	if b == nil {
		b = &bucket{key: key}
		l.buckets[key] = b
	}
	return b
}

// hasStart reports whether a call may start now. If one may later, the bucket is looked at again then.
func (l *limiter) hasStart(b *bucket) bool {
	now := time.Now()
	for len(b.starts) > 0 && now.Sub(b.starts[0]) > l.Slack {
		b.starts = b.starts[1:]
	}
	if len(b.starts) < len(b.waiting) {
		l.lacking[b] = struct{}{}
	}
	if len(b.starts) > 0 && now.Before(b.starts[0]) {
		l.lookAgain(b, b.starts[0])
		return false
	}
	return len(b.starts) > 0
}

func (l *limiter) lookAgain(b *bucket, at time.Time) {
	if b.timer != nil {
		b.timer.Reset(time.Until(at))
		return
	}
	b.timer = time.AfterFunc(time.Until(at), func() { l.scheduler.update(func() { l.noteIfDue(b) }) })
}

func (l *limiter) noteIfDue(b *bucket) {
	if !b.isDue && len(b.waiting) > 0 && l.hasStart(b) {
		b.isDue, l.due = true, append(l.due, b)
	}
}

// takeDue returns a message whose start has come, taking the keys in turn.
func (l *limiter) takeDue() *held {
	for len(l.due) > 0 {
		b := l.due[0]
		if l.due, b.isDue = l.due[1:], false; len(b.waiting) == 0 || !l.hasStart(b) {
			continue
		}
		h := b.waiting[0]
		h.reserved, h.throttled = b.starts[0], time.Since(h.awaitingAck)
		b.waiting[0], b.waiting, b.starts = nil, b.waiting[1:], b.starts[1:]
		l.scheduler.unmarkAwaitingAck(h)
		l.noteIfDue(b)
		return h
	}
	return nil
}

// mayTakeNext reports whether the next delivery may leave the line.
func (l *limiter) mayTakeNext() bool {
	s := l.scheduler
	if !l.holdsLine() { // a start that finds no slot is wasted
		return l.unasked < s.Concurrency-s.busy+s.pace.startsWithin(reserveFor/4, s.Concurrency)
	}
	may := l.hasStart(l.bucket(""))
	if !may && l.heldSince.IsZero() && s.inLine() > 0 {
		l.heldSince = time.Now()
	}
	return may
}

// admit reports whether a delivery may be called now. If not, it has been dealt with.
func (l *limiter) admit(h *held) bool {
	if h.divert != nil || !h.limited && !l.holdsLine() {
		return true
	}
	s, b := l.scheduler, l.bucket(h.limitKey)
	switch {
	case l.holdsLine():
		if b.starts, h.reserved = b.starts[1:], b.starts[0]; !l.heldSince.IsZero() {
			h.throttled, l.heldSince = time.Since(l.heldSince), time.Time{}
		}
		h.limited = true
		return true
	case time.Now().Before(b.askAt):
		l.sendAway(b, h)
	default:
		b.starts = b.starts[:min(len(b.starts), len(b.waiting))] // any more are left from before a pause, with no timer
		s.started[h], b.waiting = struct{}{}, append(b.waiting, h)
		s.markAwaitingAck(h, time.Now())
		l.lacking[b] = struct{}{}
		l.unasked++
	}
	return false
}

// sendAway has a message return when the key's earlier ones should have had their starts.
func (l *limiter) sendAway(b *bucket, h *held) {
	if next := b.askAt.Add(keyHorizon); b.lastReturn.Before(next) {
		b.lastReturn = next
	} else {
		b.lastReturn = b.lastReturn.Add(l.Interval)
	}
	wait := Wait{Delay: min(max(time.Until(b.lastReturn)-keyHorizon/2, 10*time.Millisecond), span.Max)}
	l.scheduler.pace.passed++
	l.scheduler.setAside(h, func(d *Delivery) error { return d.Delay(delivery.Limited, nil, wait, d.Record) })
}

// dispatch asks for the starts that are lacking, in one request at a time.
func (l *limiter) dispatch() {
	s := l.scheduler
	if s.flow > FlowOne {
		l.emptyBuckets(s.resume)
	}
	if l.reserving || !s.mayStart() {
		return
	}
	wanted, horizon := l.wanted()
	if len(wanted) == 0 {
		return
	}
	l.reserving = true
	go func() {
		grants, err := l.reserve(s.fetchCtx, s.sub, horizon, wanted)
		if err != nil {
			_ = Sleep(s.handlerCtx, reservePause)
		}
		s.update(func() {
			if l.reserving = false; err == nil {
				l.take(wanted, grants, horizon)
			}
		})
	}()
}

func (l *limiter) wanted() (wanted map[string]int, horizon time.Duration) {
	s := l.scheduler
	if l.holdsLine() {
		b := l.bucket("")
		l.hasStart(b)
		usable := s.Concurrency - s.busy + s.pace.startsWithin(reserveFor, s.Concurrency)
		n := min(s.inLine(), usable, l.Burst-1+l.startsWithin(reserveFor))
		if len(b.starts) > n/2 || n == len(b.starts) || time.Now().Before(b.askAt) {
			return nil, 0
		}
		return map[string]int{"": n - len(b.starts)}, queueHorizon
	}
	for b := range l.lacking {
		if n := len(b.waiting) - len(b.starts); n > 0 {
			if wanted == nil {
				wanted = map[string]int{}
			}
			wanted[b.key] = n
		} else {
			delete(l.lacking, b)
		}
	}
	return wanted, keyHorizon
}

func (l *limiter) take(wanted map[string]int, grants map[string]Grant, horizon time.Duration) {
	now := time.Now()
	for key, n := range wanted {
		b, grant := l.bucket(key), grants[key]
		for i := range min(grant.Count, n) {
			b.starts = append(b.starts, now.Add(max(0, grant.First+time.Duration(i)*l.Interval)))
		}
		if grant.Count < n {
			l.overRate(b, now.Add(max(time.Millisecond, grant.First+time.Duration(grant.Count)*l.Interval-horizon)))
		}
		l.noteIfDue(b)
	}
	if l.unasked = 0; len(l.buckets) > l.sweepAt && !l.holdsLine() {
		maps.DeleteFunc(l.buckets, func(_ string, b *bucket) bool { return len(b.waiting) == 0 && now.After(b.lastReturn) })
		l.sweepAt = 2*len(l.buckets) + 64
	}
}

func (l *limiter) overRate(b *bucket, askAt time.Time) {
	s := l.scheduler
	if b.askAt = askAt; !l.holdsLine() {
		kept := min(len(b.starts), len(b.waiting))
		for _, h := range b.waiting[kept:] {
			l.sendAway(b, h)
		}
		b.waiting = slices.Delete(b.waiting, kept, len(b.waiting))
		return
	}
	l.released = len(b.starts) == 0 && time.Until(askAt) > releaseIfNextAfter
	b.askAt = askAt.Add(jitter(queueHorizon))
	s.applyFlow()
	time.AfterFunc(time.Until(b.askAt), func() {
		s.update(func() {
			l.released = false
			s.applyFlow()
		})
	})
}

func (l *limiter) emptyBuckets(take func(*held)) {
	l.unasked = 0
	for _, b := range l.buckets {
		for _, h := range slices.Backward(b.waiting) {
			take(h)
		}
		b.waiting = nil
	}
}
