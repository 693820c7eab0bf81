package pgstore

import (
	"maps"
	"sync"
	"time"
)

const (
	excusedDrops = 5
	dropMemory   = time.Hour
	maxDropKeys  = 10_000
)

// dropCounts remembers the keys whose transactions have lost their connections.
// Messages with no key share one count.
type dropCounts struct {
	mu    sync.Mutex
	byKey map[string]dropCount
}

type dropCount struct {
	n    int
	last time.Time
}

func (c dropCount) expired() bool { return time.Since(c.last) > dropMemory }

// excuse counts a lost connection, and reports whether the key has lost few enough to be blameless.
func (d *dropCounts) excuse(key string, began time.Time) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byKey == nil {
		d.byKey = map[string]dropCount{}
	}
	count, known := d.byKey[key]
	if !known && len(d.byKey) >= maxDropKeys {
		maps.DeleteFunc(d.byKey, func(_ string, c dropCount) bool { return c.expired() })
		if len(d.byKey) >= maxDropKeys {
			return false // no outage drops so many, and forgetting one could let it loop
		}
	}
	if count.expired() {
		count = dropCount{}
	}
	if !began.Before(count.last) { // transactions that were open together count once
		count = dropCount{count.n + 1, time.Now()}
		d.byKey[key] = count
	}
	return count.n <= excusedDrops
}
