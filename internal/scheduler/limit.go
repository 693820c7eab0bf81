package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	// Starts are reserved this far ahead. For a whole queue that is long, so that instances take
	// turns. A key's messages wait in the window meanwhile, so for them it is short.
	queueHorizon = 10 * time.Second
	keyHorizon   = 250 * time.Millisecond

	reserveTimeout = 2 * time.Second
	reservePause   = 250 * time.Millisecond
)

// Limit is a rate at which calls may start.
type Limit struct {
	Interval time.Duration
	Burst    int
	// Slack is how late a start may be and still count as the one that was reserved.
	Slack time.Duration
	// Key is nil if the rate is the whole queue's.
	Key func(*Delivery, *message.Message) string
	// Reserve takes up to the wanted number of starts for each of a queue's keys.
	Reserve func(ctx context.Context, queue string, horizon time.Duration, wanted map[string]int) (map[string]Grant, error)
}

// Grant is limit.Grant, which describes it.
type Grant struct {
	Count int
	First time.Duration
}

// Middleware lets a call through that the scheduler has reserved a start for, and has any other wait for one.
func (l *Limit) Middleware() message.HandlerMiddleware {
	return Middleware(func(d *Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
		h, isHeld := d.settler.(*held)
		switch {
		case d.standInOf != nil:
		case isHeld && h.reserved:
			h.reserved = false
		case isHeld && !h.limited && h.consumer != nil: // it was fetched before the limit was known
			if err := h.readLimitKey(l); err != nil {
				return nil, err
			}
			return nil, d.Postpone(errNotLimitedYet)
		default:
			if err := l.await(d, msg); err != nil {
				return nil, d.PutOff(err)
			}
		}
		return next(msg)
	}, func(sub *Subscription) {
		if s := sub.scheduler; s != nil {
			s.update(func() { s.beginLimit(l) })
		}
	})
}

var errNotLimitedYet = errors.New("its subscription has only now learnt of its rate")

// await waits in the slot, for a retry at once, a suspect, or another subscriber's message.
func (l *Limit) await(d *Delivery, msg *message.Message) error {
	ctx, sub, key := msg.Context(), d.Subscription, ""
	if l.Key != nil {
		key = l.Key(d, msg)
	}
	defer func(began time.Time) { d.throttled += time.Since(began) }(time.Now())
	for {
		grants, err := l.reserve(ctx, sub, queueHorizon, map[string]int{key: 1})
		grant := grants[key]
		if grant.Count > 0 {
			return Sleep(ctx, grant.First)
		}
		if Sleep(ctx, max(grant.First-queueHorizon, reservePause)) != nil {
			return fmt.Errorf("the rate allowed no start in time: %w", cmp.Or(err, ctx.Err()))
		}
	}
}

func (l *Limit) reserve(ctx context.Context, sub *Subscription, horizon time.Duration, wanted map[string]int) (map[string]Grant, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reserveTimeout)
	defer cancel()
	grants, err := l.Reserve(ctx, sub.Scope(), horizon, wanted)
	if err != nil {
		sub.beginOutage(&sub.limitOutage, fmt.Errorf("the rate's store is down: %w", err))
		return nil, err
	}
	sub.endOutage(&sub.limitOutage)
	return grants, nil
}

// readLimitKey reads the key of the message as it arrived. A panic comes back as an error.
func (h *held) readLimitKey(l *Limit) error {
	if h.limited = true; l.Key == nil {
		return nil
	}
	msg := h.decoded
	if h.msg != nil || msg == nil {
		msg = h.Received()
	}
	err := Recover(func() error {
		h.limitKey = l.Key(&h.Delivery, msg)
		return nil
	})
	if err != nil {
		return fmt.Errorf("Limit.Key: %w", err)
	}
	return nil
}
