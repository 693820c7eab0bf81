package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/retry"
)

var (
	errNotInBatch = errors.New("the handler called batch.Fail with a message that is not of its batch")
	errNacked     = errors.New("the handler called Nack")
)

// call is the innermost scheduler.BatchCall.
func (handle HandlerFunc) call(ctx context.Context, members []*scheduler.Member) error {
	if limit := members[0].TimeLimit; limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	messages := make([]*message.Message, len(members))
	for i, m := range members {
		messages[i], m.BatchSize = m.Message, len(members)
		own := m.Message.Context()
		defer m.Message.SetContext(own)
		m.Message.SetContext(callContext{ctx, context.WithoutCancel(own)})
	}
	byMessage, only := map[*message.Message]error{}, false // after a panic, nothing says that the others were handled
	err := scheduler.Recover(func() error {
		err := handle(messages[0].Context(), messages)
		only = err == nil || collect(err, byMessage)
		return err
	})

	someFailed := false
	for _, m := range members {
		own := byMessage[m.Message]
		delete(byMessage, m.Message)
		select {
		case <-m.Message.Nacked():
			own = errors.Join(own, errNacked)
		default:
		}
		switch {
		case own == nil:
		case len(members) == 1 && !retry.AsksToWait(own):
			return own // so that the inbox and the timeout can tell its cause, and the search an outage
		default:
			m.SetResult(own)
			someFailed, m.InDoubt = true, ctx.Err() != nil && !retry.AsksToWait(own) // another may have used up the time
		}
	}
	switch {
	case len(byMessage) > 0:
		return fmt.Errorf("%w: %v", errNotInBatch, err) //nolint:errorlint // it is not these messages' error
	case !only && someFailed:
		return scheduler.ErrUndone // the next call tells the others' error from theirs
	case someFailed:
		return errors.Join(scheduler.ErrSomeFailed, ctx.Err())
	}
	return err
}

// callContext is a call's, with a message's own values.
type callContext struct {
	context.Context
	own context.Context
}

func (c callContext) Value(key any) any {
	if value := c.own.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}

// collect adds the failures in err to byMessage, and reports whether it consists of nothing else.
func collect(err error, byMessage map[*message.Message]error) (only bool) {
	switch e := err.(type) { //nolint:errorlint // this is the unwrapping
	case *failure:
		byMessage[e.msg] = cmp.Or(byMessage[e.msg], e.error)
		return true
	case interface{ Unwrap() error }:
		return collect(e.Unwrap(), byMessage)
	case interface{ Unwrap() []error }:
		only = len(e.Unwrap()) > 0
		for _, part := range e.Unwrap() {
			only = collect(part, byMessage) && only
		}
	}
	return only
}
