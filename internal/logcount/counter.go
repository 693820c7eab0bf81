package logcount

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"
)

const (
	interval   = 10 * time.Second
	maxSources = 1000
	maxCauses  = 10 // of one source
)

// source is a kind of line, but for its cause.
type source struct {
	level                slog.Level
	text, handler, queue string
}

// otherCauses is the cause of every line past a bound. A real cause is empty or ends in a NUL.
const otherCauses = "other"

// count is the lines of one kind that are not yet written.
type count struct {
	repeats int
	mixed   bool // of kinds past a bound
	last    slog.Record
	to      slog.Handler
	order   uint64
}

type counter struct {
	mu      sync.Mutex
	sources map[source]map[string]*count
	lines   uint64
	timer   *time.Timer // nil while no kind is known
	closed  bool
	ticking sync.WaitGroup // counts the timer from when it is set until its function returns
}

// isRepeat counts a line, unless it is the first of its kind.
func (c *counter) isRepeat(from source, cause string, to slog.Handler, record slog.Record) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return false
	}
	if c.sources[from] == nil && len(c.sources) >= maxSources {
		from, cause = source{level: from.level}, otherCauses
	}
	causes := c.sources[from]
	if causes == nil {
		causes = map[string]*count{}
		c.sources[from] = causes
	}
	if causes[cause] == nil && len(causes) >= maxCauses {
		cause = otherCauses
	}
	n := causes[cause]
	if n == nil {
		causes[cause] = &count{mixed: cause == otherCauses}
		if c.timer == nil {
			c.setTimer()
		}
		return false
	}
	c.lines++
	n.repeats++
	n.last, n.to, n.order = record.Clone(), to, c.lines
	return true
}

// setTimer needs c.mu.
func (c *counter) setTimer() {
	c.ticking.Add(1)
	c.timer = time.AfterFunc(interval, func() {
		defer c.ticking.Done()
		c.flush()
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.timer = nil; len(c.sources) > 0 && !c.closed {
			c.setTimer()
		}
	})
}

func (c *counter) close() {
	c.mu.Lock()
	c.closed = true
	if c.timer != nil && c.timer.Stop() {
		c.ticking.Done()
	}
	c.mu.Unlock()
	c.ticking.Wait()
	c.flush()
}

// flush writes each count in the order of its last line, whose time it keeps.
func (c *counter) flush() {
	due := c.takeCounts()
	slices.SortFunc(due, func(a, b count) int { return cmp.Compare(a.order, b.order) })
	for _, n := range due {
		n.last.AddAttrs(slog.Int("repeats", n.repeats))
		if n.mixed {
			n.last.AddAttrs(slog.Bool("mixed", true))
		}
		_ = n.to.Handle(context.Background(), n.last) // as slog.Logger does
	}
}

// takeCounts also forgets the kinds that have not come again, so that their next line is a first.
func (c *counter) takeCounts() (due []count) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for from, causes := range c.sources {
		for cause, n := range causes {
			if n.repeats == 0 {
				delete(causes, cause)
				continue
			}
			due = append(due, *n)
			*n = count{mixed: n.mixed}
		}
		if len(causes) == 0 {
			delete(c.sources, from)
		}
	}
	return due
}
