package console

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/millpond-go/millpond/deadletter"
)

const (
	// A page waits this long for the first counts, and less once there are some to fall back on.
	firstCountsWait, countsWait = 5 * time.Second, time.Second
	// countsLag is how long the counts may take to show a change.
	countsLag = 2 * time.Second
)

var errNoAnswer = errors.New("the broker has not answered")

// counts is the last status that could be had, and why there is no newer one.
type counts struct {
	deadletter.Status
	foreign []deadletter.QueueStatus
	At      time.Time // zero if there has been none
	Err     error

	askedAt time.Time // of the oldest question that has no answer yet
}

func (c *Console) counts(ctx context.Context) counts {
	c.mu.Lock()
	wait := countsWait
	if c.counted.At.IsZero() {
		wait = firstCountsWait
	}
	if c.counted.askedAt.IsZero() {
		c.counted.askedAt = time.Now()
	}
	// In the background, so that an answer which comes too late for this page serves the next.
	waitCtx, answered := context.WithTimeout(ctx, wait)
	defer answered()
	_ = c.spawn(func() { c.recount(); answered() })
	c.mu.Unlock()
	<-waitCtx.Done()
	return c.lastCounts()
}

func (c *Console) recount() {
	status, err := c.watcher.Status(c.workCtx)
	var foreign deadletter.Status
	if len(c.config.Foreign) > 0 && (err == nil || errors.Is(err, deadletter.ErrNoManagement)) { // they may be all that it shows
		foreign, err = c.foreignWatcher.Status(c.workCtx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counted.Err, c.counted.askedAt = err, (time.Time{}); err == nil {
		c.counted.Status, c.counted.foreign, c.counted.At = status, foreign.Queues, time.Now()
	}
}

func (c *Console) lastCounts() counts {
	c.mu.Lock()
	defer c.mu.Unlock()
	last := c.counted
	if last.Err == nil && !last.askedAt.IsZero() && time.Since(last.askedAt) >= firstCountsWait {
		last.Err = errNoAnswer
	}
	return last
}

func (c counts) queue(name string) (deadletter.QueueStatus, bool) {
	at := slices.IndexFunc(c.Queues, func(queue deadletter.QueueStatus) bool { return queue.Name == name })
	if at < 0 {
		return deadletter.QueueStatus{}, false
	}
	return c.Queues[at], true
}

// depth is how many messages a selection's source holds.
type depth struct {
	messages int
	// at is the earliest that they may have been counted. It is zero if the count cannot be trusted, as while a reader holds some.
	at time.Time
}

func (c *Console) depthOf(now counts, s selection) depth {
	queue, known := now.queue(s.Queue)
	if s.Queue == c.client.CatchAll() {
		queue, known = deadletter.QueueStatus{DLQ: now.CatchAll}, true
	}
	for _, foreign := range now.foreign {
		if foreign.Name == s.Queue {
			queue, known = deadletter.QueueStatus{DLQ: foreign.Depth}, true
		}
	}
	d := depth{queue.DLQ.Messages, now.At.Add(-countsLag)}
	doubtful := queue.DLQ.Unknown || queue.DLQ.Consumers > 0
	if s.Waiting {
		d.messages, doubtful = queue.Waiting(), queue.WaitingUnknown()
	} else if queue.Stored > 0 {
		d.messages = queue.Stored
	}
	if !known || now.Err != nil || doubtful {
		d.at = time.Time{}
	}
	return d
}
