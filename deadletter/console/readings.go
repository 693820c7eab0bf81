package console

import (
	"maps"
	"net/http"
	"slices"
	"sync/atomic"
	"time"
)

const (
	maxReadings      = 32
	maxSnapshotBytes = 128 << 20
	// A snapshot that no page has asked for in this long is dropped.
	keepUnused = 10 * time.Minute
	// A page waits this long for a reading. Then it shows what there is, and polls.
	readingWait = 700 * time.Millisecond

	// A reading keeps other readers out, so a snapshot serves for a multiple of the time that it took.
	restIfChanged, restIfVisited = 3, 10
	minRest, minVisitedRest      = time.Second, 5 * time.Second
	maxSnapshotAge               = 5 * time.Minute

	// refreshHeader marks the requests by which an open page keeps itself current.
	refreshHeader = "Millpond-Refresh"
)

// reading keeps the snapshot of one selection current, for every page that shows it. Console.mu guards it.
type reading struct {
	queue   string
	waiting bool
	last    *snapshot
	// depth is how many messages the source held for last, or -1 if that is unknown.
	depth   int
	err     error
	expired bool

	done               chan struct{} // nil unless it is running
	found              *atomic.Int64
	began, ended, used time.Time
}

// listing is the state of a reading, for a page.
type listing struct {
	Snapshot *snapshot // nil if there is none yet
	Err      error     // of the latest try
	// Changed says that messages have come or gone since the snapshot.
	Changed bool
	Running bool
	Found   int // by the running reading
}

// Pending reports that there is nothing to show yet.
func (l listing) Pending() bool { return l.Snapshot == nil && l.Err == nil }

// list starts a reading of s if one is due, and waits a moment for it.
func (c *Console) list(r *http.Request, s selection, now counts) listing {
	d := c.depthOf(now, s)
	c.mu.Lock()
	defer c.mu.Unlock()
	key := s.readingKey()
	current := c.readings[key]
	if current == nil {
		if c.evictReadings(); len(c.readings) >= maxReadings {
			return listing{Running: true}
		}
		current = &reading{queue: s.Queue, waiting: s.Waiting, expired: true}
		c.readings[key] = current
	}
	current.used = time.Now()
	if current.done == nil && current.due(d, r.Header.Get(refreshHeader) == "") {
		c.startReading(current, s, d)
	}
	if done := current.done; done != nil {
		timeout := time.After(time.Until(current.began.Add(readingWait)))
		c.mu.Unlock()
		select {
		case <-done:
		case <-timeout:
		}
		c.mu.Lock()
	}
	l := listing{Snapshot: current.last, Err: current.err, Changed: current.depth >= 0 && current.differs(d), Running: current.done != nil}
	if l.Running {
		l.Found = int(current.found.Load())
	}
	return l
}

// differs reports that a count which is newer than the snapshot disagrees with it.
func (r *reading) differs(d depth) bool {
	return r.last != nil && d.at.After(r.last.At) && d.messages != r.depth
}

// due spares a page that is merely open, since a reading counts as a delivery of each message.
func (r *reading) due(d depth, visited bool) bool {
	age, took := time.Since(r.ended), r.ended.Sub(r.began)
	switch {
	case r.waiting && !visited && r.err == nil: // their count never rests, and a reading copies each
		return r.expired
	case r.expired || age > maxSnapshotAge:
		return true
	case r.err != nil:
		return age > minVisitedRest
	case r.differs(d):
		return d.messages == 0 || age > max(minRest, restIfChanged*took)
	}
	return (visited || r.last.Partial) && age > max(minVisitedRest, restIfVisited*took)
}

// startReading needs c.mu.
func (c *Console) startReading(r *reading, s selection, d depth) {
	if d.at.IsZero() || d.at.Before(c.lastOperationEnd(s.Queue)) {
		d.messages = -1
	}
	done, found := make(chan struct{}), new(atomic.Int64)
	err := c.spawn(func() {
		defer close(done)
		snap, err := c.takeSnapshot(c.workCtx, s, found)
		c.mu.Lock()
		defer c.mu.Unlock()
		if r.err, r.done, r.ended = err, nil, time.Now(); err == nil {
			if r.last, r.depth = snap, d.messages; !s.Group("").Narrowed() {
				r.depth = snap.count
			}
			r.began = later(r.began, c.lastOperationEnd(s.Queue)) // waiting its turn is not the cost of reading
		}
		c.evictReadings()
	})
	if err != nil {
		r.err = err
		return
	}
	r.done, r.found, r.began, r.expired = done, found, time.Now(), false
}

// evictReadings drops the least recently used, to make room for one more. It needs c.mu.
func (c *Console) evictReadings() {
	keys := slices.SortedFunc(maps.Keys(c.readings), func(a, b string) int { return c.readings[b].used.Compare(c.readings[a].used) })
	bytes := 0
	for i, key := range keys {
		r := c.readings[key]
		bytes += r.last.bytes()
		if r.done == nil && (i >= maxReadings-1 || (i > 0 && bytes > maxSnapshotBytes) || time.Since(r.used) > keepUnused) {
			delete(c.readings, key)
		}
	}
}

// dropSnapshots forgets what an operation has made untrue. It needs c.mu.
func (c *Console) dropSnapshots(queue string) {
	for _, r := range c.readings {
		if r.queue == queue {
			r.last, r.err, r.expired = nil, nil, r.done == nil
		}
	}
}

// isReading reports whether this console is reading the source of s.
func (c *Console) isReading(s selection) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.readings {
		if r.queue == s.Queue && r.waiting == s.Waiting && r.done != nil {
			return true
		}
	}
	return false
}

func (c *Console) readAgain(w http.ResponseWriter, _ *http.Request, s selection) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r := c.readings[s.readingKey()]; r != nil && r.done == nil {
		r.expired = true
	}
	return redirect(w, s.Link(""))
}

// lastSnapshot may return nil. It needs c.mu.
func (c *Console) lastSnapshot(s selection) *snapshot {
	if r := c.readings[s.readingKey()]; r != nil {
		return r.last
	}
	return nil
}
