package deadletter

import (
	"sync"
	"time"
)

const maxMissAge = 5 * time.Minute

// misses remembers the queues that were looked for in vain, since the broker logs an error
// for each try. One is left alone for as long as it has been missing, up to maxMissAge.
type misses struct {
	mu    sync.Mutex
	names map[string]miss
}

type miss struct{ first, last time.Time }

func (m *misses) recent(name string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	known, ok := m.names[name]
	return ok && time.Since(known.last) < min(known.last.Sub(known.first), maxMissAge)
}

func (m *misses) note(name string, exists bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known, ok := m.names[name]
	switch now := time.Now(); {
	case exists:
		delete(m.names, name)
	case ok:
		m.names[name] = miss{known.first, now}
	default:
		m.names[name] = miss{now, now}
	}
}
