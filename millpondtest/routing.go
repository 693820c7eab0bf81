package millpondtest

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
)

// stored is a message in the broker, with any record in its metadata. Nothing changes its msg.
type stored struct {
	msg                  *message.Message
	exchange, routingKey string
	sequence             uint64
	redelivered          bool
}

func clone(msg *message.Message) *message.Message {
	msg = msg.Copy()
	msg.Payload = bytes.Clone(msg.Payload)
	return msg
}

type queue struct {
	name         string
	ready        []stored
	consumers    []*consumer // the next to be served comes first
	singleActive bool
	owner        *channel // of an ordered queue
}

type binding struct {
	exchange, kind, pattern string
	queue                   *queue
}

func (b binding) matches(exchange, key string) bool {
	switch {
	case exchange != b.exchange:
		return false
	case b.kind == "fanout":
		return true
	case b.kind == "topic":
		return matchWords(strings.Split(b.pattern, "."), strings.Split(key, "."))
	}
	return key == b.pattern
}

func matchWords(pattern, key []string) bool {
	switch {
	case len(pattern) == 0:
		return len(key) == 0
	case pattern[0] == "#":
		return matchWords(pattern[1:], key) || len(key) > 0 && matchWords(pattern, key[1:])
	}
	return len(key) > 0 && (pattern[0] == "*" || pattern[0] == key[0]) && matchWords(pattern[1:], key[1:])
}

func (p *Pond) declare(name, exchange, kind, pattern string) *queue {
	p.mu.Lock()
	defer p.mu.Unlock()
	q := p.queues[name]
	if q == nil {
		q = &queue{name: name}
		p.queues[name], p.bindings = q, append(p.bindings, binding{pattern: name, queue: q})
	}
	if b := (binding{exchange, kind, pattern, q}); exchange != "" && !slices.Contains(p.bindings, b) {
		p.bindings = append(p.bindings, b)
	}
	return q
}

func (p *Pond) route(s stored) error {
	var queues []*queue
	p.mu.Lock()
	for _, b := range p.bindings {
		if b.matches(s.exchange, s.routingKey) && !slices.Contains(queues, b.queue) {
			queues = append(queues, b.queue)
		}
	}
	p.mu.Unlock()
	if len(queues) == 0 {
		return fmt.Errorf("%w: no queue is bound for exchange %q and routing key %q; wait for router.Running()", scheduler.ErrUnroutable, s.exchange, s.routingKey)
	}
	for _, q := range queues {
		p.push(q, s)
	}
	return nil
}

func (p *Pond) push(q *queue, s stored) {
	defer p.change(q)()
	p.sequence++
	s.sequence = p.sequence
	q.ready = append(q.ready, s)
}

// change takes the lock, and returns an unlock that first delivers what q then can.
func (p *Pond) change(q *queue) (unlock func()) {
	p.mu.Lock()
	return func() {
		defer p.mu.Unlock()
		for len(q.ready) > 0 {
			i := slices.IndexFunc(q.consumers, func(c *consumer) bool { return c.credit > 0 })
			if i < 0 || i > 0 && q.singleActive {
				return
			}
			c := q.consumers[i]
			c.deliver(q.ready[0])
			if q.ready[0], q.ready = (stored{}), q.ready[1:]; !q.singleActive {
				q.consumers = append(slices.Delete(q.consumers, i, i+1), c)
			}
		}
	}
}

func (p *Pond) after(delay time.Duration, do func()) {
	time.AfterFunc(delay, func() {
		if p.openCtx.Err() == nil {
			do()
		}
	})
}
