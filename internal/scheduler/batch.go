package scheduler

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Batching is how a handler takes its messages together. Each message still goes through the
// router and the middlewares by itself, in a slot of its own, and waits there for its batch.
type Batching struct {
	Size, MaxBytes int
	Wait           time.Duration
	// Run must release every member.
	Run func([]*Member)
}

// Member is one message of a batch.
type Member struct {
	*Delivery
	Message   *message.Message
	HasResult bool
	Err       error

	held     *held
	joined   time.Time
	released chan struct{}
}

// InBatch is what a delivery's middlewares and its batch tell each other.
type InBatch struct {
	BatchSteps []BatchStep
	InboxKey   string
	// RunsAlone asks for a batch of one, as a suspect does, or a message with a transaction of its own.
	RunsAlone bool

	// BatchSize is that of the last call that it was in.
	BatchSize int
	// A failure shows no outage if it was BesideSuccess, and counts as one with the others of its FailureGroup.
	BesideSuccess bool
	FailureGroup  string
}

// BatchCall is one call of a batch handler. Its error is that of the members that it gives no result.
type BatchCall func(ctx context.Context, members []*Member) error

// BatchStep is what a middleware does around a whole [BatchCall], in place of each message.
type BatchStep func(next BatchCall) BatchCall

var (
	// ErrSomeFailed says that a call has given the members which failed their results, and the others succeeded.
	ErrSomeFailed = errors.New("some messages of the batch failed")
	// ErrUndone says that the work of a call's other members has been rolled back.
	ErrUndone = errors.New("the batch was rolled back")

	errNotBatchedYet = errors.New("its subscription is making room for batches")
)

// SetResult gives the member its result, which is nil for a success.
func (m *Member) SetResult(err error) { m.Err, m.HasResult = err, true }

// Release lets the message go on with its result. That ends its context, so it must follow the call.
func (m *Member) Release() { close(m.released) }

// Batched reports that the call will be part of a batch.
func (d *Delivery) Batched() bool {
	h, isHeld := d.settler.(*held)
	return isHeld && h.sequence > 0 && !d.RunsAlone
}

// AddBatchStep puts step inside those of the middlewares further out, until remove is called.
func (d *Delivery) AddBatchStep(step BatchStep) (remove func()) {
	outer := d.BatchSteps
	d.BatchSteps = append(outer, step)
	return func() { d.BatchSteps = outer }
}

// Join returns the message's result once its batch has run. Any other subscriber than ours gives batches of one.
func (b *Batching) Join(msg *message.Message) error {
	d := Of(msg)
	if d == nil {
		d = observeUnknown(msg)
	}
	m := &Member{Delivery: d, Message: msg, joined: time.Now(), released: make(chan struct{})}
	h, isHeld := d.settler.(*held)
	switch {
	case !isHeld || d.RunsAlone:
		b.Run([]*Member{m})
	case h.sequence == 0:
		s := h.session.scheduler
		s.update(func() { s.batching = cmp.Or(s.batching, b) })
		return d.Postpone(errNotBatchedYet)
	default:
		m.held = h
		s := h.session.scheduler
		s.update(func() { s.batcher.add(m) })
		<-m.released
	}
	return m.Err
}

// batcher cuts a subscription's batches. The scheduler's lock guards it.
type batcher struct {
	*Batching
	scheduler *scheduler
	most      int // batches at once

	sequence    uint64
	approaching []*held   // started, in order; those at the front have yet to join
	pending     []*Member // in the order in which they were started
	bytes       int
	timer       *time.Timer

	running, runningMembers int
}

// beginBatches comes once the first message is back in line, so that none overtakes it.
func (s *scheduler) beginBatches() {
	if s.batching == nil || s.batcher != nil {
		return
	}
	s.batcher = &batcher{Batching: s.batching, scheduler: s, most: s.Concurrency}
	s.batcher.resize()
	switch {
	case s.ExactPrefetch:
	case s.Consumer == Replaceable:
		s.Prefetch = 0
	default:
		s.Prefetch, s.reopen = min(max(s.Prefetch, 2*s.Concurrency), maxPrefetch), s.Consumer == Sole
	}
	wake(s.wakeWindow)
}

// resize gives each message of a batch a slot, or fewer where that many large bodies would not fit.
func (b *batcher) resize() {
	s := b.scheduler
	fit := max(b.MaxBytes, maxBytesAhead)/int(s.pace.largest+1) + 1
	s.Concurrency = min(b.most*min(b.Size, fit), maxPrefetch-maxAhead)
}

func (b *batcher) started(h *held) {
	b.sequence++
	h.sequence, b.approaching = b.sequence, append(b.approaching, h)
}

func (b *batcher) add(m *Member) {
	m.held.joined = true
	at := len(b.pending)
	for at > 0 && b.pending[at-1].held.sequence > m.held.sequence {
		at--
	}
	b.pending, b.bytes = slices.Insert(b.pending, at, m), b.bytes+m.held.size
}

// dispatch starts the batches that are due.
func (b *batcher) dispatch() {
	for len(b.approaching) > 0 && (b.approaching[0].joined || !b.approaching[0].inSlot) {
		b.approaching[0], b.approaching = nil, b.approaching[1:]
	}
	for b.running < b.most && len(b.pending) > 0 {
		n, bytes := len(b.pending), b.bytes
		if b.most == 1 && len(b.approaching) > 0 { // one at a time, batches keep the queue's order
			n, _ = slices.BinarySearchFunc(b.pending, b.approaching[0].sequence, func(m *Member, sequence uint64) int { return cmp.Compare(m.held.sequence, sequence) })
			for _, m := range b.pending[n:] {
				bytes -= m.held.size
			}
		}
		if n == 0 || n < b.Size && bytes < b.MaxBytes && !b.cannotGrow() && !b.hasWaited() {
			return
		}
		b.start(min(n, b.Size))
	}
}

// cannotGrow reports that waiting would bring no more messages.
func (b *batcher) cannotGrow() bool {
	s := b.scheduler
	if len(b.pending)+b.runningMembers < s.busy {
		return false
	}
	awaitTheirKeys := s.sequencer != nil && len(s.sequencer.crowded) > 0 && s.inLine() == 0
	return !s.mayStart() || s.stopping() || b.running == 0 && (s.busy >= s.Concurrency || awaitTheirKeys)
}

func (b *batcher) hasWaited() bool {
	left := b.Wait - time.Since(b.pending[0].joined)
	if left > 0 && b.timer == nil {
		b.timer = time.AfterFunc(left, func() { b.scheduler.update(func() { b.timer = nil }) })
	}
	return left <= 0
}

func (b *batcher) start(most int) {
	n, bytes := 0, 0
	for ; n < most && (n == 0 || bytes+b.pending[n].held.size <= b.MaxBytes); n++ {
		bytes += b.pending[n].held.size
	}
	members := slices.Clone(b.pending[:n])
	b.pending, b.bytes = slices.Delete(b.pending, 0, n), b.bytes-bytes
	b.running, b.runningMembers = b.running+1, b.runningMembers+n
	go func() {
		defer b.scheduler.update(func() { b.running, b.runningMembers = b.running-1, b.runningMembers-n })
		b.Run(members)
	}()
}
