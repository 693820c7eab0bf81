package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/confirm"
)

const maxOperations = 100

// operation is one confirmed action on a selection. Console.mu guards it, and pages get copies.
type operation struct {
	request
	User string
	// Subject is the cause or the one message that was chosen, in words.
	Subject string
	// Started is zero while it waits for the queue's earlier operations.
	Asked, Started, Ended time.Time
	Progress              deadletter.Progress
	Stopped               bool
	Err                   error
	// Interrupted says that it ended in a way that may leave a message both dealt with and in place.
	Interrupted bool
	// Unremoved is how many of those were found in place afterwards.
	Unremoved int

	progressed time.Time
	replayed   replayedSet
	ctx        context.Context
	stop       context.CancelFunc
	done       chan struct{}
}

// Running reports that it has not ended.
func (o operation) Running() bool { return o.Ended.IsZero() }

// Stopping reports that it has been told to stop, and is settling what it has in flight.
func (o operation) Stopping() bool { return o.Running() && o.ctx.Err() != nil }

// Link is the relative URL of a view of it.
func (o operation) Link(view string) string {
	return o.Selection.List().Link(view) + "&operation=" + o.ID
}

func (c *Console) startOperation(w http.ResponseWriter, r *http.Request, s selection) error {
	req, err := parseRequest(r, s)
	if err != nil {
		return err
	}
	return c.start(w, r, req)
}

// start leads to the operation that req asks for, which may have begun already.
func (c *Console) start(w http.ResponseWriter, r *http.Request, req request) error {
	s := req.Selection
	o := &operation{request: req, User: clip(c.config.User(r)), Asked: time.Now(), done: make(chan struct{})}
	c.mu.Lock()
	defer c.mu.Unlock()
	var earlier []*operation
	for _, other := range c.operations {
		if other.ID == o.ID {
			return redirect(w, other.Link("operation")+"&repeated")
		}
		if other.Selection.Queue == s.Queue && req.waitsFor(other.request) {
			earlier = append(earlier, other)
		}
	}
	if err := c.makeRoomForOperation(); err != nil {
		return err
	}
	counted := c.lastSnapshot(s)
	o.Subject = subjectOf(s, counted.matching(s))
	ctx, stop := context.WithCancel(c.workCtx)
	if err := c.spawn(func() { c.runOperation(ctx, o, earlier, counted) }); err != nil {
		stop()
		return err
	}
	o.ctx, o.stop = ctx, stop
	c.operations = slices.Insert(c.operations, 0, o)
	return redirect(w, o.Link("operation"))
}

// makeRoomForOperation needs c.mu.
func (c *Console) makeRoomForOperation() error {
	if len(c.operations) < maxOperations {
		return nil
	}
	for i, o := range slices.Backward(c.operations) {
		if !o.Running() {
			c.operations = slices.Delete(c.operations, i, i+1)
			return nil
		}
	}
	return refusal{http.StatusServiceUnavailable, fmt.Sprintf("%d operations are running. Wait for one to end, or stop one.", maxOperations)}
}

func subjectOf(s selection, m matches) string {
	switch {
	case len(s.Messages) > 1:
		return ""
	case len(s.Messages) == 1 && m.Count > 0:
		return m.Rows[0].Name
	case len(s.Messages) == 1:
		return s.Messages[0]
	case s.Cause != "" && m.Count > 0:
		return m.Groups[0].Cause
	}
	return s.Cause
}

func (c *Console) runOperation(ctx context.Context, o *operation, earlier []*operation, counted *snapshot) {
	defer close(o.done)
	update := func(change func()) {
		c.mu.Lock()
		defer c.mu.Unlock()
		change()
	}
	logger := c.config.Logger.With("operation", o.ID, "user", o.User, "queue", o.Selection.Queue, "selection", o.Selection.key(), "count", o.Count)
	logger.Info("millpond console: " + o.Action.Name + " started")
	for _, other := range earlier {
		select {
		case <-other.done:
		case <-ctx.Done():
		}
	}
	update(func() { o.Started, o.progressed = time.Now(), time.Now() })
	var replayed replayedSet
	if o.Action.Replays {
		if counted == nil {
			counted, _ = c.takeSnapshot(ctx, o.Selection, new(atomic.Int64)) // the replay meets the same error
		}
		replayed = newReplayedSet(counted.matching(o.Selection).Rows, o.asOf)
	}
	progress, err := o.Action.run(ctx, c, o.request, func(progress deadletter.Progress) {
		update(func() { o.Progress, o.progressed = progress, time.Now() })
	})
	logger.Info("millpond console: "+o.Action.Name+" ended", "done", progress.Done, "error", err)

	stopped := errors.Is(err, context.Canceled)
	interrupted, unremoved := o.Action.Sends && errors.Is(err, confirm.ErrUnconfirmed), 0
	if stopped || errors.Is(err, deadletter.ErrNotFound) { // the page tells of a shortfall
		err = nil
	}
	if err != nil && progress.Matched > 0 && o.Action.Counted() {
		update(func() { o.Progress, o.Err = progress, err })
		interrupted, unremoved = checkAfterFailure(ctx, c.source(o.Selection), o.request, progress, err)
	}
	update(func() {
		o.Progress, o.Stopped, o.Err, o.Ended = progress, stopped, err, time.Now()
		if o.Interrupted, o.Unremoved = interrupted, unremoved; progress.Done > 0 {
			o.replayed = replayed
		}
		if !o.Action.OnQueue && (progress.Matched > 0 || err == nil) {
			c.dropSnapshots(o.Selection.Queue)
		}
		o.correction = nil // it may be large
		o.stop()
	})
}

func (c *Console) stopOperation(w http.ResponseWriter, r *http.Request, s selection) error {
	o, err := c.operationIn(r, s)
	if err != nil {
		return err
	}
	o.stop()
	return redirect(w, o.Link("operation"))
}

func (c *Console) operationIn(r *http.Request, s selection) (operation, error) {
	for _, o := range c.operationsOn(s.Queue) {
		if o.ID == r.URL.Query().Get("operation") {
			return o, nil
		}
	}
	return operation{}, refusal{http.StatusNotFound, "The console has no record of this operation, most likely because it has restarted. " +
		"A restart stops an operation, and leaves in place the messages that it had not reached."}
}

// operationsOn returns those of a queue, or of all if the name is empty, the newest first.
func (c *Console) operationsOn(queue string) (copies []operation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, o := range c.operations {
		if queue == "" || o.Selection.Queue == queue {
			copies = append(copies, *o)
		}
	}
	return copies
}

// lastOperationEnd is when one on the queue last ended. It needs c.mu.
func (c *Console) lastOperationEnd(queue string) (end time.Time) {
	for _, o := range c.operations {
		if o.Selection.Queue == queue {
			end = later(end, o.Ended)
		}
	}
	return end
}
