package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// HandleFunc is the work of one middleware on one delivery.
type HandleFunc func(d *Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error)

// Decider is a middleware's reaction to the result of a call. What it returns goes on to the next one out.
type Decider interface {
	Decide(d *Delivery, err error) error
}

type step struct {
	handle HandleFunc
	bind   func(*Subscription)
}

// Middleware makes a Watermill middleware of handle. If bind is set, it hears of each
// subscription once, at its first delivery.
func Middleware(handle HandleFunc, bind func(*Subscription)) message.HandlerMiddleware {
	return (&step{handle, bind}).around
}

func (st *step) around(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		d := Of(msg)
		if d == nil {
			d = observeUnknown(msg)
		}
		if d.standInOf == nil {
			d.Subscription.bind(st)
		}
		state := d.enter(msg)
		if state == running {
			return st.handle(d, next, msg)
		}
		growStack()
		if state == settled || state == abandoned {
			if d = d.enterLate(msg); d == nil {
				return nil, ErrInterrupted
			}
		}
		return d.settler.run(d, func(msg *message.Message) ([]*message.Message, error) { return d.pass(st, next, msg) }, msg)
	}
}

// growStack makes room for the middlewares in one step, while there are few frames to move. The
// router starts a goroutine for each message, whose stack would otherwise be copied from deep inside them.
//
//go:noinline
func growStack() {
	var room [4 << 10]byte
	runtime.KeepAlive(&room)
}

// enter returns the state that it found.
func (d *Delivery) enter(msg *message.Message) state {
	d.mu.Lock()
	defer d.mu.Unlock()
	found := d.state
	if found == offered || found == returned {
		d.Subscription.acksAreFinal.Store(!isClosed(msg.Acked()))
		d.setState(running)
	}
	return found
}

// pass runs the outermost middleware of ours.
func (d *Delivery) pass(st *step, next message.HandlerFunc, outer *message.Message) (outputs []*message.Message, err error) {
	if len(d.deciders) > 0 { // an outer middleware is repeating a call that succeeded
		_ = d.decide(0, ErrInterrupted)
	}
	// The handler gets a message of its own, so that its Ack or Nack cannot hide the router's.
	msg := message.NewMessage(outer.UUID, outer.Payload)
	msg.Metadata = outer.Metadata
	msg.SetContext(&deliveryContext{outer.Context(), d, msg})
	d.msg, d.identity, d.fate, d.failure = msg, "", fate{}, nil
	d.started, d.result = time.Now(), ErrGoexit
	defer func() {
		if value := recover(); value != nil {
			d.result = newPanicError(value)
		}
		if d.result != nil {
			d.result = d.decide(0, d.result) // those that were skipped on the way out
		}
		d.took, d.ackedEarly, err = time.Since(d.started), isClosed(outer.Acked()), d.result
	}()
	outputs, d.result = st.handle(d, next, msg)
	d.markOutputs(outputs)
	return outputs, d.result
}

// Try calls next and passes its result to decider, exactly once. An error is passed at once.
// A success is not one until the router has published the outputs, so decider waits for that.
func (d *Delivery) Try(next message.HandlerFunc, msg *message.Message, decider Decider) ([]*message.Message, error) {
	depth := len(d.deciders)
	if d.deciders == nil {
		d.deciders = make([]Decider, 0, 4)
	}
	d.deciders = append(d.deciders, decider)
	outputs, err := Call(next, msg)
	if err != nil || d.Resolved() {
		return nil, d.decide(depth, err)
	}
	return outputs, nil
}

// decide passes err to the deciders past depth, from the inside out.
func (d *Delivery) decide(depth int, err error) error {
	for len(d.deciders) > depth {
		if d.Resolved() {
			err = nil // an outer middleware's failure comes too late to matter
		} else if err != nil && !errors.Is(err, ErrInterrupted) {
			d.failure = err
		}
		last := d.deciders[len(d.deciders)-1]
		d.deciders = d.deciders[:len(d.deciders)-1]
		err = d.ask(last, err)
	}
	return err
}

// ask survives a panic in a function of the user's, such as a retry rule.
func (d *Delivery) ask(decider Decider, err error) error {
	return Recover(func() error { return decider.Decide(d, err) })
}

// Recover returns a panic in call as its error.
func Recover(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = newPanicError(value)
		}
	}()
	return call()
}

// Call runs next. A panic or a Nack comes back as an error, and outputs that came with
// an error are dropped, since the router would publish them once the error is dealt with.
func Call(next message.HandlerFunc, msg *message.Message) (outputs []*message.Message, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = newPanicError(value)
		}
		if err == nil && isClosed(msg.Nacked()) {
			err = errHandlerNacked
		}
		if err != nil {
			outputs = nil
		}
	}()
	return next(msg)
}

func newPanicError(value any) error {
	if err, ok := value.(error); ok {
		return fmt.Errorf("panic: %w\n\n%s", err, debug.Stack())
	}
	return fmt.Errorf("panic: %v\n\n%s", value, debug.Stack())
}

// Fail applies the handler's policy to a failure that its middlewares did not see, by running
// them around a handler that only fails. It returns what they leave undecided.
func (d *Delivery) Fail(cause error) error { return d.failUnder(d.Subscription.policy(), cause) }

func (d *Delivery) failUnder(policy message.HandlerMiddleware, cause error) error {
	if policy == nil {
		return cause
	}
	d.discardPrepared()
	ctx, cancel := context.WithCancelCause(d.settler.copyCtx())
	defer cancel(nil)
	// The delivery itself may yet be entered by a middleware in front that goes on after its Nack.
	standIn := &Delivery{Source: d.Source, Subscription: d.Subscription, settler: decideOnly{d.settler}, standInOf: d, cancel: cancel}
	msg := d.Received()
	msg.SetContext(&deliveryContext{ctx, standIn, msg})
	_, err := policy(func(*message.Message) ([]*message.Message, error) { return nil, cause })(msg)
	err = standIn.decide(0, cmp.Or(err, cause))
	standIn.discardPrepared()
	standIn.awaitSteps()
	d.fate, d.failure = standIn.fate, cause
	return err
}

// decideOnly leaves the fate for another delivery's settler to carry out.
type decideOnly struct{ settler }

func (s decideOnly) returning(d *Delivery) bool { return s.settler.returning(d.standInOf) }

func (decideOnly) run(_ *Delivery, pass message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	return pass(msg)
}
