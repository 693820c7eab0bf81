package delivery

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// HandlerFunc is a Watermill handler that is also given the message's delivery.
type HandlerFunc func(d *Delivery, msg *message.Message) ([]*message.Message, error)

// Wrap makes a Watermill handler of h. The outermost Wrap on a message holds back its
// settlement while h runs, and stamps the outputs with their cause.
func Wrap(h HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx := msg.Context()
		d := Of(msg)
		if d == nil {
			d = withoutBroker(ctx)
			ctx = d.context(ctx)
		}
		if d.enter(msg) {
			return d.runOutermost(ctx, h, msg)
		}
		return h(d, msg)
	}
}

func (d *Delivery) runOutermost(ctx context.Context, h HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	growStack()
	d.abandon()
	// A broker counts whole milliseconds, and can be a fraction of one early. More than that is clock skew.
	if due := d.Record.Due; !due.IsZero() && time.Until(due) <= 2*time.Millisecond {
		time.Sleep(time.Until(due))
	}
	if d.ackedGone {
		ctx = context.WithoutCancel(ctx) // the ack has cancelled it
		if d.owned {
			d.outliveSubscription()
		}
	}

	// The handler gets a stand-in, so that its own Ack or Nack cannot hide the router's.
	d.msg = message.NewMessage(msg.UUID, msg.Payload)
	d.msg.Metadata = msg.Metadata
	d.msg.SetContext(&standInContext{ctx, d.msg, d})

	d.chainErr = ErrNacked // stands if h never returns
	defer d.leave(msg)
	outputs, err := h(d, d.msg)
	d.chainErr = err
	for _, output := range outputs {
		d.stamp("", output)
		// A Timeout or a lease has cancelled the handler's context by now.
		if output.Context().Done() != nil {
			output.SetContext(context.WithoutCancel(output.Context()))
		}
	}
	if d.ackedEarly && len(outputs) > 0 && d.Broker != nil {
		d.takeBackAck(msg)
	}
	return outputs, err
}

// takeBackAck undoes the ack of a middleware such as InstantAck in front of ours. It would
// turn the router's Nack, which is the only sign that the outputs were not published, into a no-op.
func (d *Delivery) takeBackAck(msg *message.Message) {
	if !d.owned { // the subscriber ends the context once it has seen the ack
		select {
		case <-msg.Context().Done():
		case <-time.After(minStorePause):
			return
		}
	}
	ctx, metadata := msg.Context(), msg.Metadata
	*msg = *message.NewMessageWithContext(ctx, msg.UUID, msg.Payload)
	msg.Metadata = metadata
	d.last = verdictOf(msg)
}

// outliveSubscription serves a message that the transport has acked and forgotten, because
// a middleware in front of ours acked it and then held it past the grace.
func (d *Delivery) outliveSubscription() {
	d.Subscription.Log().Error("a message was acked before the middleware saw it, and a crash now would lose it; add InstantAck after Millpond's middleware, or remove it")
	life, end := context.WithCancel(context.WithoutCancel(d.life))
	context.AfterFunc(d.life, func() { time.AfterFunc(time.Minute, end) })
	d.life = life
}

// withoutBroker serves a message from any other Pub/Sub. Its consumer group is unknown,
// so each handler stands for a queue of its own.
func withoutBroker(ctx context.Context) *Delivery {
	topic := message.SubscribeTopicFromCtx(ctx)
	handler := message.HandlerNameFromCtx(ctx)
	sub := &Subscription{Topic: topic, Queue: topic + "/" + handler}
	sub.handler.Store(&handler)
	return &Delivery{Source: Source{Subscription: sub, Record: Record{Queue: sub.Queue}}, life: context.WithoutCancel(ctx)}
}

// enter reports whether this is the outermost Wrap.
func (d *Delivery) enter(msg *message.Message) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.phase == running {
		return false
	}
	if d.ackedEarly = isClosed(msg.Acked()); d.ackedEarly {
		d.Subscription.ackHabit.Store(acksEarly)
		d.ackedGone = !d.owned || d.phase == settled
	} else if d.Subscription.ackHabit.Load() == habitUnknown {
		d.Subscription.ackHabit.CompareAndSwap(habitUnknown, acksLast)
	}
	d.managed, d.started = true, time.Now()
	d.fate, d.causes = fate{}, causes{}
	d.setPhase(running)
	return true
}

// abandon ends the steps of an earlier success that an outer middleware is now repeating.
// They see a message that returns by itself, so they let go of it and make no copy.
func (d *Delivery) abandon() {
	d.requeued = true
	_ = d.runSteps(ErrInterrupted)
	d.requeued = false
}

func (d *Delivery) leave(msg *message.Message) {
	d.took = cmp.Or(d.took, time.Since(d.started))
	switch {
	case d.owned && !d.ackedGone, d.watched: // the transport settles, or the watcher
	case len(d.steps) == 0 || isClosed(msg.Acked()) || d.Subscription.Handler() == "":
		d.finish(d.chainErr) // no router's verdict is to come, or nothing waits for it
	default:
		d.watched = true
		defer func() { go d.watch(verdictOf(msg)) }()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.setPhase(ended)
}

// Call runs next. A panic or a Nack comes back as an error, and outputs that came with
// an error are dropped, since the router would publish them once the error is dealt with.
func (d *Delivery) Call(next message.HandlerFunc, msg *message.Message) (outputs []*message.Message, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &PanicError{Value: value, Stack: debug.Stack()}
		}
		if err == nil && !d.Resolved() && isClosed(msg.Nacked()) {
			err = ErrNacked
		}
		if err != nil {
			outputs = nil
		}
	}()
	return next(msg)
}

// Then passes the result of a [Delivery.Call] to step, exactly once. An error is passed at
// once. A success is not one until the router has published the outputs, so step waits
// for that and gets nil or [ErrNacked]. What step returns goes on to the next middleware out.
func (d *Delivery) Then(outputs []*message.Message, err error, step func(error) error) ([]*message.Message, error) {
	if err != nil || d.Resolved() {
		return nil, step(err)
	}
	if d.steps == nil {
		d.steps = d.stepsRoom[:0]
	}
	d.steps = append(d.steps, step)
	return outputs, nil
}

// PanicError is a handler's panic.
type PanicError struct {
	Value any
	Stack []byte
}

func (e *PanicError) Error() string { return fmt.Sprintf("panic: %v\n\n%s", e.Value, e.Stack) }

// Unwrap returns the panic's value if that is an error.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return err
}

// growStack makes room for the chain in one step, while there are few frames to move. The
// router starts a goroutine for each message, whose stack would otherwise double twice from deep inside.
//
//go:noinline
func growStack() {
	var room [4 << 10]byte
	runtime.KeepAlive(&room)
}
