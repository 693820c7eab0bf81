package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	// Starts are reserved this far ahead. For a whole queue that is long, so that instances take
	// turns. A key's messages wait in the window meanwhile, so for them it is short.
	queueHorizon = 10 * time.Second
	keyHorizon   = 250 * time.Millisecond

	// A call has this long, and what is left of the slack, to get from its slot to the middleware.
	entryTime = 25 * time.Millisecond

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
		case isHeld && time.Since(h.reserved) <= l.Slack+entryTime:
			h.reserved = time.Time{}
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

// await is for a retry at once, a suspect, a call that is late, or another subscriber's message.
func (l *Limit) await(d *Delivery, msg *message.Message) error {
	defer func(began time.Time) { d.throttled += time.Since(began) }(time.Now())
	ctx, cancel := context.WithCancel(msg.Context())
	defer cancel()
	key, horizon, sleep := "", queueHorizon, Sleep
	if l.Key != nil {
		key = l.Key(d, msg)
	}
	if h, isHeld := d.settler.(*held); isHeld {
		defer context.AfterFunc(h.session.scheduler.fetchCtx, cancel)()
		if l.Key != nil && h.consumer != nil { // it comes before its key's later messages, and holds up no other key
			horizon, sleep = 2*keyHorizon, h.sleepOutsideSlot
		}
	}
	if deadline, has := ctx.Deadline(); has { // half the time is kept for the call
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	for {
		if deadline, has := ctx.Deadline(); has { // a start that cannot be awaited would be lost to all
			horizon = max(0, min(horizon, time.Until(deadline)-time.Millisecond))
		}
		grants, err := l.reserve(ctx, d.Subscription, horizon, map[string]int{key: 1})
		switch grant := grants[key]; {
		case grant.Count > 0 && grant.First <= 0:
			return nil
		case grant.Count > 0:
			return Sleep(ctx, grant.First)
		case sleep(ctx, max(grant.First-horizon+jitter(horizon), reservePause)) != nil:
			return fmt.Errorf("the rate allowed no start in time: %w", cmp.Or(err, ctx.Err()))
		}
	}
}

// jitter delays a request for a start, so that the instance nearest to the store does not get every one.
func jitter(horizon time.Duration) time.Duration { return rand.N(horizon/4 + 1) }

func (h *held) sleepOutsideSlot(ctx context.Context, d time.Duration) error {
	s := h.session.scheduler
	s.update(func() {
		s.freeSlot(h)
		s.markAwaitingAck(h, time.Now())
	})
	if err := Sleep(ctx, d); err != nil {
		return err
	}
	return h.takeSlotAgain()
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
