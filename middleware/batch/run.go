package batch

import (
	"context"
	"errors"
	"slices"
	"uuid"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/retry"
)

// This many messages in a row that fail alone are taken for an outage, and the rest fail with them.
const (
	outageAfter        = 3
	outageAfterSuccess = 8
)

var errInDoubt = errors.New("some failures may have followed from another")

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
			group = uuid.New().String()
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
				for _, m := range pending[1:] {
					m.FailedWithOthers = true
				}
				return err
			}
			if last := len(pending) - 1; inARow == outageAfter-1 && !r.succeeded && last > 1 { // neighbours are often alike
				r.pending = append([]*scheduler.Member{pending[last]}, pending[:last]...)
			}
		}
	}
	return nil
}

// takeResults takes the members that have a result, or are no longer to be called, from those pending.
func (r *run) takeResults() {
	behind := false
	r.pending = slices.DeleteFunc(r.pending, func(m *scheduler.Member) bool {
		m.SkipUnlessCallable(behind)
		if behind = behind || m.HoldsUpQueue(); m.Err != nil {
			r.failed = append(r.failed, m)
		} else if m.HasResult {
			m.Release()
		}
		return m.HasResult
	})
}

// call returns nil if each member has a result.
func (r *run) call(members []*scheduler.Member) error {
	ctx := members[0].Ctx
	if len(members) > 1 {
		shared, cancel := context.WithCancelCause(context.Background()) // so that none sees another's values
		defer cancel(nil)
		for _, m := range members {
			defer context.AfterFunc(m.Ctx, func() { cancel(context.Cause(m.Ctx)) })()
		}
		ctx = shared
	}
	call := scheduler.BatchCall(r.handle.call)
	for _, step := range slices.Backward(members[0].BatchSteps) {
		call = step(call)
	}
	err := call(ctx, members)
	if err == nil || errors.Is(err, scheduler.ErrSomeFailed) {
		err = nil
		for _, m := range members {
			if !m.HasResult {
				r.succeeded = true
				m.SetResult(nil)
			}
		}
	}
	for _, m := range members {
		if m.InDoubt {
			m.InDoubt, m.HasResult, m.Err, err = false, false, nil, errInDoubt
		}
	}
	return err
}
