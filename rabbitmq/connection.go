package rabbitmq

import (
	"context"
	"sync"
	"time"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/scheduler"
)

// idleFor lets subscriptions that follow each other, as for replies, share a connection.
const idleFor = 2 * time.Second

// consumeConnection is a subscriber's connection, which is closed once nothing needs it.
type consumeConnection struct {
	client *Client

	mu            sync.Mutex
	link          *link.Link
	users         int
	holdsQueues   bool // exclusive ones, which would go with it
	idle          *time.Timer
	expiringTiers []*workQueue
}

func (c *consumeConnection) acquire() *link.Link {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link == nil {
		c.link = link.New(c.client.dial, "consume")
		c.client.connections.Store(c, nil)
	}
	c.users++
	return c.link
}

func (c *consumeConnection) release(queue *workQueue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.users--; queue.hasExpiringTiers() {
		c.expiringTiers = append(c.expiringTiers, queue)
	}
	c.closeSoonIfIdle()
}

func (c *consumeConnection) keepForQueues(keep bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holdsQueues = keep
	c.closeSoonIfIdle()
}

// closeSoonIfIdle needs c.mu.
func (c *consumeConnection) closeSoonIfIdle() {
	if c.idle != nil {
		c.idle.Stop()
	}
	if c.link == nil {
		return
	}
	c.idle = time.AfterFunc(idleFor, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.users == 0 && !c.holdsQueues {
			c.closeLocked()
		}
	})
}

func (c *consumeConnection) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeLocked()
}

func (c *consumeConnection) closeLocked() {
	if c.link == nil {
		return
	}
	c.link.Close() // an exclusive queue goes only now
	ctx, cancel := context.WithTimeout(c.client.openCtx, scheduler.CloseGrace)
	defer cancel()
	for _, queue := range c.expiringTiers {
		queue.removeExpiringTiers(ctx)
	}
	c.link, c.expiringTiers = nil, nil
	c.client.connections.Delete(c)
}
