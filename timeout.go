package millpond

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
)

// NoTimeout turns off the Timeout that a policy would otherwise inherit.
const NoTimeout time.Duration = math.MaxInt64

// ErrTimeout is the cause of a call's context once it has run for Policy.Timeout.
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
	return scheduler.Middleware(func(d *scheduler.Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
		parent := msg.Context()
		ctx, cancel := context.WithTimeoutCause(parent, timeout, cause)
		defer cancel()
		defer time.AfterFunc(timeout, d.TimedOut).Stop()
		defer msg.SetContext(parent)
		msg.SetContext(ctx)
		outputs, err := next(msg)
		if err != nil && !errors.Is(err, ErrTimeout) && errors.Is(context.Cause(ctx), ErrTimeout) {
			err = fmt.Errorf("%w: %w", cause, err)
		}
		return outputs, err
	}, nil), nil
}
