package scheduler

import (
	"context"
	"errors"
	"maps"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Observer describes a subscriber that acks and nacks by itself.
type Observer struct {
	// CopyCtx bounds the storing of a copy.
	CopyCtx context.Context
	// Returning, if set, reports that the subscriber has given the message back, as it does when it closes.
	Returning func() bool
}

// observed settles before the middlewares return, since the subscriber's ack follows at once.
// Only a success waits for the router's verdict, to commit or release.
type observed struct {
	Observer
	watching bool
	requeued atomic.Bool
}

// Observe gives msg a delivery on behalf of a subscriber that settles by itself.
func Observe(msg *message.Message, sub *Subscription, source Source, observer Observer) *Delivery {
	d := (&observed{Observer: observer}).newDelivery(sub, source, msg)
	sub.belongsTo(msg.Context())
	msg.SetContext(&deliveryContext{Context: msg.Context(), delivery: d})
	return d
}

func (o *observed) newDelivery(sub *Subscription, source Source, msg *message.Message) *Delivery {
	return &Delivery{Source: source, Subscription: sub, settler: o, acked: msg.Acked(), nacked: msg.Nacked()}
}

// again returns a running delivery of the same message.
func (o *observed) again(d *Delivery, msg *message.Message) *Delivery {
	again := (&observed{Observer: o.Observer}).newDelivery(d.Subscription, d.Source, msg)
	again.state = running
	return again
}

func (o *observed) copyCtx() context.Context { return o.CopyCtx }

func (o *observed) returning(d *Delivery) bool {
	return o.requeued.Load() || !isClosed(d.acked) && (o.CopyCtx.Err() != nil || o.Returning != nil && o.Returning())
}

func (o *observed) run(d *Delivery, pass message.HandlerFunc, msg *message.Message) (outputs []*message.Message, err error) {
	parent := msg.Context()
	defer msg.SetContext(parent)
	ctx := parent
	if isClosed(msg.Acked()) {
		ctx = context.WithoutCancel(ctx) // the subscriber cancels it on seeing the ack
	}
	d.mu.Lock()
	ctx, d.cancel = context.WithCancelCause(ctx)
	d.mu.Unlock()
	msg.SetContext(ctx)

	exited := true
	defer func() {
		if err = o.leave(d); exited { // by Goexit, so the router gives no verdict
			giveVerdict(msg, err)
		}
	}()
	if d.Subscription.orderOfHandler() != nil { // it stays with the broker
		d.Subscription.StoreDown(ErrSerialSubscriber)
		<-ctx.Done()
		d.result, exited = ErrInterrupted, false
		return nil, nil
	}
	for outputs, _ = pass(msg); d.fate.kind == postponed || d.waitsInPlace(); outputs, _ = pass(msg) {
		pause := d.Subscription.pauseBeforeNextTry()
		if d.waitsInPlace() {
			pause, d.fate, d.result = d.beginWaitInPlace(), fate{}, ErrInterrupted
		}
		if Sleep(ctx, pause) != nil {
			break
		}
	}
	exited = false
	return outputs, nil
}

func giveVerdict(msg *message.Message, err error) {
	if err == nil {
		msg.Ack()
	} else {
		msg.Nack()
	}
}

func (o *observed) leave(d *Delivery) error {
	hasRouter := d.Subscription.Handler() != ""
	if d.result != nil || d.Resolved() || !hasRouter {
		defer d.leave(settled)
		return d.SettleNow(d.result)
	}
	first := !o.watching
	o.watching = true
	d.leave(returned)
	if first {
		sub, noted := d.Subscription, make(chan struct{})
		sub.mu.Lock()
		if sub.watched == nil {
			sub.watched = map[*Delivery]chan struct{}{}
		}
		sub.watched[d] = noted
		sub.mu.Unlock()
		go o.watch(d, noted)
	}
	return nil
}

// watch follows a success. If the outputs then fail, the subscriber requeues the message
// before we can make a copy, so the failure is kept for its redelivery.
func (o *observed) watch(d *Delivery, noted chan struct{}) {
	sub, verdict := d.Subscription, d.awaitVerdict(nil, func() {})
	isSettled := errors.Is(verdict, errAlreadySettled)
	sub.mu.Lock()
	if !isSettled && isClosed(d.nacked) {
		o.requeued.Store(true)
		sub.nacked.add(d.Fingerprint, &earlierCall{failure: verdict}, keepFailures)
	}
	delete(sub.watched, d)
	sub.mu.Unlock()
	if close(noted); !isSettled {
		_ = d.SettleNow(verdict)
	}
}

// EarlierFailure returns the failure for which the subscriber requeued an observed message, if it did.
func (d *Delivery) EarlierFailure() error {
	if !d.Redelivered {
		return nil
	}
	sub := d.Subscription
	sub.mu.Lock()
	watched := maps.Clone(sub.watched)
	sub.mu.Unlock()
	for earlier, noted := range watched {
		if earlier.Fingerprint == d.Fingerprint && isClosed(earlier.nacked) {
			<-noted // the broker can be quicker than the watcher
		}
	}
	sub.mu.Lock()
	defer sub.mu.Unlock()
	if call := sub.nacked.take(d.Fingerprint); call != nil {
		return call.failure
	}
	return nil
}

// SettleNow carries out an observed delivery's fate, and returns nil if the message may be acked.
func (d *Delivery) SettleNow(err error) error {
	if err = d.decide(0, err); d.fate.kind == postponed {
		err = d.putOffInstead()
	}
	d.discardPrepared()
	d.awaitSteps()
	if d.cancel != nil {
		defer d.cancel(nil)
	}
	return d.carryOut(err)
}
