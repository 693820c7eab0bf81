package scheduler

import (
	"cmp"
	"context"
	"errors"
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
	// InDoubt says that its failure may be only a consequence of another's, so it needs another call.
	InDoubt bool
	// No call is made for it once Ctx has ended. TimeLimit, if set, bounds each of its calls.
	Ctx       context.Context
	TimeLimit time.Duration

	batching *Batching
	held     *held
	waits    bool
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
	// FailedWithOthers says that splitting stopped before it, so it may be healthy and is not to be given up.
	FailedWithOthers bool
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
	errBehind        = errors.New("an earlier message waits in place")
)

// SetResult gives the member its result, which is nil for a success.
func (m *Member) SetResult(err error) {
	m.Err, m.HasResult, m.waits = err, true, err != nil || m.fate.kind == postponed || m.waitsInPlace()
}

// HoldsUpQueue reports that its result keeps it in its place, where no later message may pass it.
func (m *Member) HoldsUpQueue() bool {
	return m.HasResult && m.waits && m.held != nil && m.held.session.scheduler.serial && m.Subscription.inPlace.Load()
}

// SkipUnlessCallable gives a result to a member that is no longer to be called, or not while it is behind one that holds up the queue.
func (m *Member) SkipUnlessCallable(behind bool) {
	switch {
	case m.HasResult:
	case m.Ctx.Err() != nil:
		m.SetResult(context.Cause(m.Ctx))
	case m.held == nil:
	case m.held.session.ctx.Err() != nil: // another instance may have it by now
		m.SetResult(ErrInterrupted)
	case behind:
		m.SetResult(m.Postpone(errBehind))
	case m.Subscription.Orders != nil:
		if may, err := m.held.mayRunInOrder(); !may {
			m.SetResult(err)
		}
	}
}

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
	_, err := inDelivery(func(msg *message.Message) ([]*message.Message, error) { return nil, b.join(Of(msg), msg) })(msg)
	return err
}

// inDelivery makes the message's delivery run, where no other middleware of ours has.
var inDelivery = Middleware(func(_ *Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	return next(msg)
}, nil)

func (b *Batching) join(d *Delivery, msg *message.Message) error {
	m := &Member{Delivery: d, Message: msg, Ctx: msg.Context(), batching: b, joined: time.Now(), released: make(chan struct{})}
	d.FailedWithOthers = false
	h, isHeld := d.settler.(*held)
	switch {
	case !isHeld || d.RunsAlone:
		b.Run([]*Member{m})
	case h.sequence == 0:
		s := h.session.scheduler
		s.update(func() { s.batching = cmp.Or(s.batching, b) })
		return d.Postpone(errNotBatchedYet)
	default:
		// A middleware's deadline is meant for a call, and must not run out while batches are gathered and split.
		if deadline, has := m.Ctx.Deadline(); has && deadline.After(m.joined) {
			m.Ctx, m.TimeLimit = &h.ctx, deadline.Sub(m.joined)
		}
		m.held = h
		s := h.session.scheduler
		s.update(func() { s.batcher.add(m) })
		<-m.released
	}
	return m.Err
}
