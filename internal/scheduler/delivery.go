package scheduler

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/contextkey"
)

// Delivery is one message, from its arrival to its settlement.
type Delivery struct {
	Source
	Subscription *Subscription
	// Prepared is what a [Preparer] made for the call. The middleware that uses it sets it to nil.
	Prepared Prepared
	// Applying is the pond whose middleware is running, so that one added twice applies once.
	Applying any
	InBatch

	settler       settler
	acked, nacked <-chan struct{} // the router's verdict
	cancel        context.CancelCauseFunc

	mu      sync.Mutex
	state   state
	changed chan struct{} // closed at the next change under mu
	outputs outputs

	// The router's goroutine owns these while the delivery is running, and the settler afterwards.
	msg          *message.Message // as the middlewares see it; nil if none has
	identity     string
	deciders     []Decider
	result       error // of the middlewares
	failure      error // the last that a middleware was given
	ackedEarly   bool
	fate         fate
	started      time.Time
	took         time.Duration
	throttled    time.Duration
	standInOf    *Delivery
	pendingSteps atomic.Int32
	afterSteps   func()
}

type state uint8

const (
	offered   state = iota // no middleware of ours has seen it
	running                // it is inside them
	returned               // they have returned, and the router's verdict is to come
	settled                // the verdict has been taken
	abandoned              // the subscription stopped with no verdict
)

// settler carries out a delivery's fate.
type settler interface {
	// copyCtx bounds the storing of a copy. Unlike the message's context, no middleware cancels it.
	copyCtx() context.Context
	returning(*Delivery) bool
	// run makes one pass through the middlewares, or several, and returns what the router is to see.
	run(d *Delivery, pass message.HandlerFunc, msg *message.Message) ([]*message.Message, error)
}

// deliveryContext leads to a delivery. With msg set, it also spares each inner middleware a
// walk down the router's chain of values.
type deliveryContext struct {
	context.Context
	delivery *Delivery
	msg      *message.Message
}

func (c *deliveryContext) Value(key any) any {
	if key == (contextkey.Delivery{}) {
		return c.delivery
	}
	return c.Context.Value(key)
}

// From returns the delivery that ctx descends from, or nil.
func From(ctx context.Context) *Delivery {
	d, _ := ctx.Value(contextkey.Delivery{}).(*Delivery)
	return d
}

// Of returns msg's own delivery, or nil. Some Pub/Subs pass a publisher's context on
// to the next handler, so a delivery in the context may be another message's.
func Of(msg *message.Message) *Delivery {
	ctx := msg.Context()
	if own, ok := ctx.(*deliveryContext); ok && own.msg == msg {
		return own.delivery
	}
	if d := From(ctx); d != nil && d.Subscription.belongsTo(ctx) {
		return d
	}
	return nil
}

// Received returns a fresh copy of the message as it arrived. Where the transport
// keeps none, changes that the handler made to the payload show.
func (d *Delivery) Received() *message.Message {
	if d.Broker == nil {
		return d.msg.Copy()
	}
	return d.Broker.Received()
}

// Properties returns the transport's, if it has any.
func (d *Delivery) Properties() Properties {
	if d.Broker == nil {
		return Properties{}
	}
	return d.Broker.Properties()
}

// Returning reports that the message goes back to its queue by itself, because the subscriber
// is closing or has lost its channel. A failure then spends no retry and makes no copy.
func (d *Delivery) Returning() bool { return d.settler.returning(d) }

// Cancel cancels the context of the call.
func (d *Delivery) Cancel(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.cancel != nil {
		d.cancel(cause)
	}
}

// BeginStep keeps the delivery from being acked or copied until [Delivery.EndStep], so that
// a middleware can finish its work in the background.
func (d *Delivery) BeginStep() { d.pendingSteps.Add(1) }

// EndStep may settle the delivery, and call the outcome hook, before it returns.
func (d *Delivery) EndStep() {
	if d.pendingSteps.Add(-1) < 0 {
		d.pendingSteps.Store(0)
		d.afterSteps()
	}
}

func (d *Delivery) whenStepsEnd(then func()) {
	d.afterSteps = then
	d.EndStep()
}

func (d *Delivery) awaitSteps() {
	ended := make(chan struct{})
	d.whenStepsEnd(func() { close(ended) })
	<-ended
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// Sleep returns ctx's error if that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
