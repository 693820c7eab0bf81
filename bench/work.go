package main

import (
	"cmp"
	"errors"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/millpond-go/millpond/internal/quorum"
)

const (
	tierDelay = 100 * time.Millisecond
	lease     = 30 * time.Second
	window    = time.Minute // short, so that old runs' keys leave the stores
)

var errFirstCall = errors.New("fails once")

// work describes a backlog and its handler.
type work struct {
	messages, size, concurrency int
	handlerTime                 time.Duration
	// failEvery makes every nth message fail its first call. Zero means none.
	failEvery int
	// tier is the retry's delay. Zero means tierDelay.
	tier           time.Duration
	dedup, ordered bool
	// prefetchCount is every contender's. Zero means four for each handler, and at least 16.
	prefetchCount int
	// These put servers a millisecond away.
	distantStores, distantBroker bool
}

func (w work) tierDelay() time.Duration { return cmp.Or(w.tier, tierDelay) }

func (w work) prefetch() int { return cmp.Or(w.prefetchCount, max(4*w.concurrency, 16)) }

// servers is how a contender reaches them.
func (w work) servers() servers {
	s := direct
	if w.distantStores {
		s.redis, s.postgres = distant().redis, distant().postgres
	}
	if w.distantBroker {
		s.amqp = distant().amqp
	}
	return s
}

// handler is the one handler that every contender calls, with a message's number.
type handler func(n string) error

// consumer prepares to consume a queue. Only start is timed.
type consumer func(w work, queue string, handle handler) (start, stop func())

// drains times a consumer from its start until every message of a backlog has succeeded.
func (w work) drains(name string, prepare consumer) contender {
	return contender{name, func() result {
		n := scaled(w.messages)
		queue, remove := newQueue(w.tierDelay())
		defer remove()
		if w.ordered && w.failEvery > 0 {
			declareRungs(queue, w.tierDelay())
		}
		calls, done := make([]atomic.Int32, n), make(chan struct{})
		var succeeded atomic.Int64
		start, stop := prepare(w, queue, func(number string) error {
			if w.handlerTime > 0 {
				time.Sleep(w.handlerTime)
			}
			i, needed := must(strconv.Atoi(number)), int32(1)
			if w.failEvery > 0 && i%w.failEvery == 0 {
				needed = 2
			}
			switch call := calls[i].Add(1); {
			case call < needed:
				return errFirstCall
			case call == needed && succeeded.Add(1) == int64(n):
				close(done)
			}
			return nil
		})
		defer stop()
		aged := time.After(quorum.SafeAge + 200*time.Millisecond) // a running service's tiers are not brand new
		fill(queue, newMessages(n, w.size))
		<-aged
		return timed(n, func() {
			start()
			select {
			case <-done:
			case <-time.After(5 * time.Minute):
				panic(name + " did not finish")
			}
		})
	}}
}

func (w work) with(change func(*work)) work {
	change(&w)
	return w
}
