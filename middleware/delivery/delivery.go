package delivery

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Source is what a transport knows about one delivery.
type Source struct {
	Subscription *Subscription
	// Broker is nil where the transport cannot store copies.
	Broker Broker
	Record Record
	// CorrelationID and Type are the transport's own properties of those names, and
	// RoutingKey is the key that the message was first published with.
	CorrelationID, Type, RoutingKey string
	// Failure, if set, is how this message's last call ended, too late to be acted on.
	Failure error
	// OnLateNack, if set, hears that a subscriber which settles by itself has
	// requeued a message after the middlewares returned.
	OnLateNack func()
}

// Delivery is one message in hand, from its arrival to its settlement.
type Delivery struct {
	Source

	life  context.Context // bounds our own steps; unlike the message's, no middleware cancels it
	owned bool            // the transport calls Await and Settle
	// The verdict on the message as handed out, and as the router gives it. They differ
	// once an early ack has been taken back.
	first, last verdict

	mu      sync.Mutex
	phase   phase
	stepped chan struct{} // closed at the next change of phase
	causes  causes

	// The chain's goroutine owns the rest while it runs, and the settler afterwards.
	msg        *message.Message
	managed    bool
	ackedEarly bool
	ackedGone  bool // acked to the broker already, so only a copy can save it
	requeued   bool
	watched    bool
	chainErr   error
	steps      []func(error) error
	stepsRoom  [4]func(error) error // the pond's chain, with no allocation
	fate       fate
	started    time.Time
	took       time.Duration
}

// fate is the part of an [Outcome] that resolving decides.
type fate struct {
	kind  Kind
	err   error
	delay time.Duration
}

type phase int

const (
	unseen phase = iota
	running
	ended
	settled
)

type contextKey struct{}

// New starts a delivery whose transport holds the broker's ack until [Delivery.Settle].
// Its attempts to store a copy end with life.
func New(life context.Context, source Source) *Delivery {
	return &Delivery{Source: source, life: life, owned: true}
}

// Offer readies msg to be handed out with ctx. Call [Delivery.Await] once it has been.
func (d *Delivery) Offer(ctx context.Context, msg *message.Message) {
	msg.SetContext(d.context(ctx))
	d.first = verdictOf(msg)
	d.last = d.first
}

// Attach gives msg a delivery on behalf of a subscriber that settles by itself.
func Attach(life context.Context, msg *message.Message, source Source) {
	d := &Delivery{Source: source, life: life}
	msg.SetContext(d.context(msg.Context()))
}

func (d *Delivery) context(parent context.Context) context.Context {
	return context.WithValue(parent, contextKey{}, d)
}

// From returns the delivery that ctx descends from, or nil.
func From(ctx context.Context) *Delivery {
	d, _ := ctx.Value(contextKey{}).(*Delivery)
	return d
}

// Of returns msg's own delivery, or nil. Some Pub/Subs pass a publisher's context on
// to the next handler, so a delivery in the context may be another message's.
func Of(msg *message.Message) *Delivery {
	ctx := msg.Context()
	if own, ok := ctx.(*standInContext); ok && own.msg == msg {
		return own.delivery
	}
	d := From(ctx)
	if d == nil || !d.Subscription.belongsTo(message.HandlerNameFromCtx(ctx)) {
		return nil
	}
	return d
}

// standInContext spares each inner middleware a walk down the router's chain of values.
type standInContext struct {
	context.Context
	msg      *message.Message
	delivery *Delivery
}

// Received returns a fresh copy of the message as it arrived. Where the transport
// keeps none, changes that the handler made to the payload show.
func (d *Delivery) Received() *message.Message {
	if d.Broker == nil {
		return d.msg.Copy()
	}
	return d.Broker.Received()
}

// Owned reports whether the transport waits for the middlewares and obeys [Subscription.Flow].
func (d *Delivery) Owned() bool { return d.owned }

// Managed reports whether any middleware built with [Wrap] has seen the message.
func (d *Delivery) Managed() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.managed
}

// Resolved reports whether the message's fate is decided, so that it can be acked.
func (d *Delivery) Resolved() bool { return d.fate.kind != "" }

// Returning reports that the message goes back to its queue by itself. A failure then
// spends no retry and makes no copy.
func (d *Delivery) Returning() bool {
	return d.requeued || (!d.ackedGone && d.Broker != nil && (d.life.Err() != nil || d.Broker.Returning()))
}

// setPhase needs d.mu.
func (d *Delivery) setPhase(p phase) {
	d.phase = p
	if d.stepped != nil {
		close(d.stepped)
		d.stepped = nil
	}
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}
