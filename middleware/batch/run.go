package batch

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/retry"
)

// This many messages in a row that fail alone are taken for an outage, and the rest fail with them.
const (
	outageAfter        = 3
	outageAfterSuccess = 8
)

var (
	errNotInBatch = errors.New("the handler called batch.Fail with a message that is not of its batch")
	errNacked     = errors.New("the handler called Nack")
)

// run is one batch, through as many calls as it takes to give each message a result.
type run struct {
	handle HandlerFunc
	// failed are released last, when it is known whether their failures may be an outage's.
	failed    []*scheduler.Member
	pending   []*scheduler.Member
	succeeded bool
}

func (r *run) releaseAll() {
	rest, inCompany := scheduler.ErrGoexit, len(r.pending) > 1
	defer func() {
		var group string
		if inCompany && len(r.failed)+len(r.pending) > 0 {
			group = uuid.NewString()
		}
		for _, m := range append(r.failed, r.pending...) {
			if m.BesideSuccess, m.FailureGroup = r.succeeded, group; !m.HasResult {
				m.SetResult(rest)
			}
			m.Release()
		}
	}()
	rest = r.search()
}

// search calls the handler on ever smaller leading parts until it finds a message that fails
// alone, and so keeps the others in order. It returns the failure of any that it gives up on.
func (r *run) search() error {
	suspects := 0 // the first so many have a bad one among them
	inARow, testsAlone := 0, false
	for r.takeResults(); len(r.pending) > 0; r.takeResults() {
		pending, part := r.pending, r.pending
		if testsAlone {
			part = pending[:1]
		} else if suspects > 0 {
			part = pending[:min(max(1, suspects/2), len(pending))]
		}
		switch err := r.call(part); {
		case err == nil:
			suspects, inARow, testsAlone = max(0, suspects-len(part)), 0, false
		case errors.Is(err, scheduler.ErrUndone):
		case retry.AsksToWait(err):
			return err
		case len(part) > 1:
			suspects, testsAlone = len(part), !r.succeeded
		case retry.IsPermanent(err):
			part[0].SetResult(err)
			suspects = 0
		default:
			part[0].SetResult(err)
			suspects, testsAlone = 0, true
			if inARow++; inARow == outageAfterSuccess || inARow == outageAfter && !r.succeeded {
				return err
			}
			if last := len(pending) - 1; inARow == outageAfter-1 && !r.succeeded && last > 1 { // neighbours are often alike
				r.pending = append([]*scheduler.Member{pending[last]}, pending[:last]...)
			}
		}
	}
	return nil
}

// takeResults takes the members that have a result, or whose context has ended, from those pending.
func (r *run) takeResults() {
	r.pending = slices.DeleteFunc(r.pending, func(m *scheduler.Member) bool {
		if ctx := m.Message.Context(); !m.HasResult && ctx.Err() != nil {
			m.SetResult(context.Cause(ctx))
		}
		if m.Err != nil {
			r.failed = append(r.failed, m)
		} else if m.HasResult {
			m.Release()
		}
		return m.HasResult
	})
}

// call returns nil if each member has a result.
func (r *run) call(members []*scheduler.Member) error {
	ctx, cancel := context.WithCancelCause(members[0].Message.Context())
	defer cancel(nil)
	for _, m := range members[1:] {
		own := m.Message.Context()
		defer context.AfterFunc(own, func() { cancel(context.Cause(own)) })()
	}
	call := scheduler.BatchCall(r.callHandler)
	for _, step := range slices.Backward(members[0].BatchSteps) {
		call = step(call)
	}
	if err := call(ctx, members); err != nil && !errors.Is(err, scheduler.ErrSomeFailed) {
		return err
	}
	for _, m := range members {
		if !m.HasResult {
			r.succeeded = true
			m.SetResult(nil)
		}
	}
	return nil
}

func (r *run) callHandler(ctx context.Context, members []*scheduler.Member) error {
	messages := make([]*message.Message, len(members))
	for i, m := range members {
		messages[i], m.BatchSize = m.Message, len(members)
	}
	err := scheduler.Recover(func() error { return r.handle(ctx, messages) })

	byMessage := map[*message.Message]error{}
	only, someFailed := err == nil || collect(err, byMessage), false
	for _, m := range members {
		own := byMessage[m.Message]
		delete(byMessage, m.Message)
		select {
		case <-m.Message.Nacked():
			own = errors.Join(own, errNacked)
		default:
		}
		if own != nil {
			m.SetResult(own)
			someFailed = true
		}
	}
	switch {
	case len(byMessage) > 0:
		return fmt.Errorf("%w: %v", errNotInBatch, err) //nolint:errorlint // it is not these messages' error
	case !only && someFailed:
		return scheduler.ErrUndone // the next call tells the others' error from theirs
	case someFailed:
		return scheduler.ErrSomeFailed
	}
	return err
}
