package dedup

import (
	"context"
	"sync/atomic"
	"time"
)

// deadlines bounds store calls. Calls made at about the same time share one timer, where
// one each would cost as much as the call.
type deadlines struct {
	timeout time.Duration
	current atomic.Pointer[sharedDeadline]
}

type sharedDeadline struct {
	context.Context
	cancel context.CancelFunc // unused: others may still be waiting
	stale  time.Time
}

// from returns a context with the values of values, which ends within the timeout and no
// more than a twentieth of it sooner.
func (d *deadlines) from(values context.Context) context.Context {
	shared := d.current.Load()
	if now := time.Now(); shared == nil || now.After(shared.stale) {
		shared = &sharedDeadline{stale: now.Add(d.timeout / 20)}
		shared.Context, shared.cancel = context.WithTimeout(context.Background(), d.timeout)
		d.current.Store(shared)
	}
	return &callContext{shared, values}
}

type callContext struct {
	context.Context
	values context.Context
}

// Value asks the deadline first, as package context finds a parent's cancellation through it.
func (c *callContext) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.values.Value(key)
}
