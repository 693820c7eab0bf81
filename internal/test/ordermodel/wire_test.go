package ordermodel

import (
	"sync"
	"time"
)

// wire runs what is sent on it in order, each no sooner than its delay.
type wire struct {
	mu   sync.Mutex
	last chan struct{}
}

func (w *wire) send(delay time.Duration, arrive func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	before, done := w.last, make(chan struct{})
	w.last = done
	time.AfterFunc(delay, func() {
		defer close(done)
		if before != nil {
			<-before
		}
		arrive()
	})
}
