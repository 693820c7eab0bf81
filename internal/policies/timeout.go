package policies

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
)

// NoTimeout is millpond.NoTimeout.
const NoTimeout time.Duration = math.MaxInt64

// ErrTimeout is millpond.ErrTimeout.
var ErrTimeout = errors.New("the handler ran for longer than its Timeout")

// newTimeout returns the innermost middleware. A call that succeeds late has still done its work.
func newTimeout(timeout time.Duration) (message.HandlerMiddleware, error) {
	switch {
	case timeout == 0 || timeout == NoTimeout:
		return func(next message.HandlerFunc) message.HandlerFunc { return next }, nil
	case timeout < time.Millisecond:
		return nil, fmt.Errorf("field Timeout is %s; use at least 1ms, such as 30*time.Second, or millpond.NoTimeout", timeout)
	}
	cause := fmt.Errorf("%w of %s", ErrTimeout, timeout)
	within := func(ctx context.Context, timedOut func(), call func(context.Context) error) error {
		ctx, cancel := context.WithTimeoutCause(ctx, timeout, cause)
		defer cancel()
		defer time.AfterFunc(timeout, timedOut).Stop()
		err := call(ctx)
		if err != nil && !errors.Is(err, ErrTimeout) && errors.Is(context.Cause(ctx), ErrTimeout) {
			err = fmt.Errorf("%w: %w", cause, err)
		}
		return err
	}
	// A batch's time in being gathered, or in calls with a slow neighbour, is no message's fault.
	eachCall := func(next scheduler.BatchCall) scheduler.BatchCall {
		return func(ctx context.Context, members []*scheduler.Member) error {
			return within(ctx, members[0].TimedOut, func(ctx context.Context) error { return next(ctx, members) })
		}
	}
	return scheduler.Middleware(func(d *scheduler.Delivery, next message.HandlerFunc, msg *message.Message) (outputs []*message.Message, err error) {
		if d.Batched() {
			defer d.AddBatchStep(eachCall)()
			return next(msg)
		}
		defer msg.SetContext(msg.Context())
		err = within(msg.Context(), d.TimedOut, func(ctx context.Context) error {
			msg.SetContext(ctx)
			outputs, err = next(msg)
			return err
		})
		return outputs, err
	}, nil), nil
}
