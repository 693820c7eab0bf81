package scheduler

import (
	"cmp"
	"slices"
	"time"
)

// batcher cuts a subscription's batches. The scheduler's lock guards it.
type batcher struct {
	*Batching
	scheduler *scheduler
	most      int // batches at once

	sequence uint64
	// One at a time, batches keep the queue's order. So none passes a message that has a slot and may yet join, or join again.
	approaching []*held   // in order; the first has yet to join
	pending     []*Member // in the order in which they were started
	bytes       int
	timer       *time.Timer

	running, runningMembers int
	heldUp                  bool // by a member of the last batch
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

// started leaves a message that has been back in line its place among the others.
func (b *batcher) started(h *held) {
	if h.sequence == 0 {
		b.sequence++
		h.sequence = b.sequence
	}
	b.expect(h)
}

func (b *batcher) expect(h *held) {
	if h.joined = false; b.most == 1 {
		at, _ := slices.BinarySearchFunc(b.approaching, h.sequence, compareSequence)
		b.approaching = slices.Insert(b.approaching, at, h)
	}
}

func compareSequence(h *held, sequence uint64) int { return cmp.Compare(h.sequence, sequence) }

func (b *batcher) pendingBefore(sequence uint64) int {
	n, _ := slices.BinarySearchFunc(b.pending, sequence, func(m *Member, sequence uint64) int { return compareSequence(m.held, sequence) })
	return n
}

func (b *batcher) add(m *Member) {
	m.held.joined = true
	b.pending, b.bytes = slices.Insert(b.pending, b.pendingBefore(m.held.sequence), m), b.bytes+m.held.size
}

func (b *batcher) take(from, to int) []*Member {
	members := slices.Clone(b.pending[from:to])
	b.pending = slices.Delete(b.pending, from, to)
	for _, m := range members {
		b.bytes -= m.held.size
		b.expect(m.held)
	}
	return members
}

// dispatch starts the batches that are due.
func (b *batcher) dispatch() {
	b.returnThoseBehind()
	for len(b.approaching) > 0 && (b.approaching[0].joined || !b.approaching[0].inSlot) {
		b.approaching[0], b.approaching = nil, b.approaching[1:]
	}
	for b.running < b.most && len(b.pending) > 0 {
		n, bytes := len(b.pending), b.bytes
		if len(b.approaching) > 0 {
			if n = b.pendingBefore(b.approaching[0].sequence); n == 0 {
				return
			}
			for _, m := range b.pending[n:] {
				bytes -= m.held.size
			}
		}
		if n < b.Size && bytes < b.MaxBytes && !b.cannotGrow() && !b.hasWaited() {
			return
		}
		b.start(min(n, b.Size))
	}
}

// returnThoseBehind has members follow an earlier message that has gone back in line, or at a stop to the queue.
func (b *batcher) returnThoseBehind() {
	s, from := b.scheduler, len(b.pending)
	if b.heldUp && s.stopping() {
		from = 0
	} else if b.most == 1 && len(s.ready) > 0 && s.ready[0].sequence > 0 {
		from = b.pendingBefore(s.ready[0].sequence)
	}
	for _, m := range b.take(from, len(b.pending)) {
		m.SetResult(m.Postpone(errBehind))
		m.Release()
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

// start ends a batch where its handler changes, as a router's handler may choose among several.
func (b *batcher) start(most int) {
	n, bytes, batching := 1, b.pending[0].held.size, b.pending[0].batching
	for ; n < most && b.pending[n].batching == batching && bytes+b.pending[n].held.size <= b.MaxBytes; n++ {
		bytes += b.pending[n].held.size
	}
	members := b.take(0, n)
	b.running, b.runningMembers = b.running+1, b.runningMembers+n
	go func() {
		defer b.scheduler.update(func() {
			b.running, b.runningMembers, b.heldUp = b.running-1, b.runningMembers-n, slices.ContainsFunc(members, (*Member).HoldsUpQueue)
		})
		batching.Run(slices.Clone(members))
	}()
}
