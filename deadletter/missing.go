package deadletter

import (
	"sync"
	"time"
)

const maxAbsenceAge = 5 * time.Minute

// missingQueues remembers the queues that were not found, since the broker logs an error
// for each try. One is left alone for as long as it has been missing, up to maxAbsenceAge.
type missingQueues struct {
	mu    sync.Mutex
	names map[string]absence
}

type absence struct{ first, last time.Time }

func (m *missingQueues) recent(name string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	known, ok := m.names[name]
	return ok && time.Since(known.last) < min(known.last.Sub(known.first), maxAbsenceAge)
}

func (m *missingQueues) note(name string, exists bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known, ok := m.names[name]
	switch now := time.Now(); {
	case exists:
		delete(m.names, name)
	case ok:
		m.names[name] = absence{known.first, now}
	default:
		m.names[name] = absence{now, now}
	}
}
