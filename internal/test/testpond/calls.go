package testpond

import (
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Calls records when a handler was called, by payload. Its zero value is ready.
type Calls struct {
	mu    sync.Mutex
	times map[string][]time.Time
}

// Add records a call and returns its number for that payload, from 1.
func (c *Calls) Add(msg *message.Message) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.times == nil {
		c.times = map[string][]time.Time{}
	}
	payload := string(msg.Payload)
	c.times[payload] = append(c.times[payload], time.Now())
	return len(c.times[payload])
}

// Of returns the times of the calls with a payload.
func (c *Calls) Of(payload string) []time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.times[payload])
}

// AssertGaps checks that there was one call more than delays, and that none came early.
func (c *Calls) AssertGaps(t testing.TB, payload string, delays ...time.Duration) {
	t.Helper()
	times := c.Of(payload)
	require.Len(t, times, len(delays)+1, "calls with %q", payload)
	for i, delay := range delays {
		assert.GreaterOrEqual(t, times[i+1].Sub(times[i]), delay, "retry %d of %q", i+1, payload)
	}
}
