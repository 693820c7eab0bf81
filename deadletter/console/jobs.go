package console

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/millpond-go/millpond/deadletter"
)

// action is what a job does, and the name of the view that asks about it.
type action string

const (
	replay action = "replay"
	purge  action = "purge"
)

// job is a replay or a purge. Console.mu guards it.
type job struct {
	Action   action
	Count    int // what the user agreed to
	Progress deadletter.Progress
	Running  bool
	Stopped  bool
	Err      error

	stop context.CancelFunc
}

// order is what the confirmation form sends.
type order struct {
	action action
	filter deadletter.Filter
	rate   float64
}

// parseOrder holds a job to what was counted: no more messages, and none parked since.
func parseOrder(r *http.Request, s selection) (order, error) {
	o := order{action: action(r.URL.Query().Get("view")), filter: s.filter()}
	bad := func(field, want string) (order, error) {
		return o, refusal{http.StatusBadRequest, fmt.Sprintf("The %s is %q; it must be %s.", field, r.PostFormValue(field), want)}
	}
	count, err := strconv.Atoi(r.PostFormValue("count"))
	if err != nil || count < 1 {
		return bad("count", "a whole number from 1")
	}
	if s.Message == "" { // one message's ID already covers its time of parking
		asOf, err := time.Parse(time.RFC3339Nano, r.PostFormValue("asof"))
		if err != nil {
			return bad("asof", "a time in RFC 3339")
		}
		o.filter = o.filter.Confirmed(count, asOf)
	}
	if o.action == replay {
		if o.rate, err = strconv.ParseFloat(r.PostFormValue("rate"), 64); err != nil || !(o.rate > 0) || math.IsInf(o.rate, 0) {
			return bad("rate", "a number of messages per second, above 0")
		}
	}
	return o, nil
}

func (c *Console) startJob(w http.ResponseWriter, r *http.Request, s selection) error {
	o, err := parseOrder(r, s)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := c.jobs[s.Queue]; last != nil && last.Running {
		return refusal{http.StatusConflict, fmt.Sprintf("A %s is already running on %s. Wait for it, or stop it from the queue's page.", last.Action, s.Queue)}
	}
	ctx, stop := context.WithCancel(c.life)
	j := &job{Action: o.action, Count: o.filter.Limit, Running: true, stop: stop}
	if err := c.spawn(func() { c.runJob(ctx, j, o, s) }); err != nil {
		return err
	}
	c.jobs[s.Queue] = j
	return redirect(w, s.All().Link("job"))
}

func (c *Console) runJob(ctx context.Context, j *job, o order, s selection) {
	defer j.stop()
	logger := c.config.Logger.With("queue", s.Queue, "selection", s.Link(""), "count", j.Count)
	logger.Info("millpond console: " + string(o.action) + " started")
	onProgress := func(progress deadletter.Progress) {
		c.mu.Lock()
		defer c.mu.Unlock()
		j.Progress = progress
	}
	var progress deadletter.Progress
	var err error
	if source := c.client.Source(s.Queue); o.action == replay {
		progress, err = source.Replay(ctx, o.filter, deadletter.ReplayOptions{Rate: o.rate, OnProgress: onProgress})
	} else {
		progress, err = source.Purge(ctx, o.filter, deadletter.PurgeOptions{OnProgress: onProgress})
	}
	logger.Info("millpond console: "+string(o.action)+" ended", "done", progress.Done, "error", err)

	c.forget(s.Queue)
	c.mu.Lock()
	defer c.mu.Unlock()
	j.Progress, j.Running = progress, false
	if j.Stopped = errors.Is(err, context.Canceled); !j.Stopped && !errors.Is(err, deadletter.ErrNotFound) { // the page tells of a shortfall
		j.Err = err
	}
}

func (c *Console) stopJob(w http.ResponseWriter, _ *http.Request, s selection) error {
	if j := c.jobOf(s.Queue); j != nil {
		j.stop()
	}
	return redirect(w, s.All().Link("job"))
}

// jobOf returns a copy of a queue's latest job, or nil.
func (c *Console) jobOf(queue string) *job {
	c.mu.Lock()
	defer c.mu.Unlock()
	if j := c.jobs[queue]; j != nil {
		return new(*j)
	}
	return nil
}
