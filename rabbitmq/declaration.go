package rabbitmq

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// declaration is a queue or exchange on its way to existing, and then to being durable.
type declaration struct {
	begun           time.Time
	exists, durable result
	// firstSeen is when a queue that may be new was first declared. Read it only once it exists.
	firstSeen time.Time
	// marked says that the broker holds proof of the queue's age.
	marked atomic.Bool
}

// finish ends a declaration that has nothing to age.
func (d *declaration) finish(err error) {
	d.durable.set(err) // first, so that whoever hears of a failure starts afresh
	d.exists.set(err)
}

type declarations []*declaration

// waitUntilDurable returns once each queue can be trusted with the only copy of a message.
func (ds declarations) waitUntilDurable(ctx context.Context) error {
	for _, d := range ds {
		if err := d.durable.wait(ctx); err != nil {
			return fmt.Errorf("a new queue may not have lasted: %w", err)
		}
	}
	return nil
}

// declarationCache holds the latest declaration of each name. Its zero value is ready.
type declarationCache struct {
	mu     sync.Mutex
	byName map[string]*declaration
}

// start returns a declaration begun after since that has not failed, and runs declare if there is none.
func (c *declarationCache) start(name string, since time.Time, declare func(d, last *declaration)) *declaration {
	c.mu.Lock()
	defer c.mu.Unlock()
	last := c.byName[name]
	if last != nil && last.durable.isDone() && last.durable.err != nil {
		last = nil
	}
	if last != nil && !last.begun.Before(since) {
		return last
	}
	if c.byName == nil {
		c.byName = map[string]*declaration{}
	}
	d := &declaration{begun: time.Now(), exists: result{done: make(chan struct{})}, durable: result{done: make(chan struct{})}}
	c.byName[name] = d
	go declare(d, last)
	return d
}

// latest returns nil if the name has never been declared.
func (c *declarationCache) latest(name string) *declaration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byName[name]
}

type result struct {
	done chan struct{}
	err  error
}

func (r *result) set(err error) {
	r.err = err
	close(r.done)
}

func (r *result) wait(ctx context.Context) error {
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *result) isDone() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}
