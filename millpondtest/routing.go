package millpondtest

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// stored is a message in the broker. Nothing changes its msg.
type stored struct {
	msg        *message.Message
	routingKey string
	headers    message.Metadata // as published, with any record
	record     delivery.Record
}

func (s stored) clone() *message.Message {
	msg := s.msg.Copy()
	msg.Payload = bytes.Clone(msg.Payload)
	return msg
}

type queue struct {
	ready   []stored
	parked  []Parked
	arrival chan struct{} // closed when ready grows
}

type binding struct{ exchange, kind, pattern, queue string }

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

func (p *Pond) declare(b binding) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.queues[b.queue] == nil {
		p.queues[b.queue] = &queue{arrival: make(chan struct{})}
		p.bindings = append(p.bindings, binding{pattern: b.queue, queue: b.queue})
	}
	if b.exchange != "" {
		p.bindings = append(p.bindings, b)
	}
}

func (p *Pond) route(exchange string, s stored) error {
	var queues []string
	p.mu.Lock()
	for _, b := range p.bindings {
		if b.matches(exchange, s.routingKey) && !slices.Contains(queues, b.queue) {
			queues = append(queues, b.queue)
		}
	}
	p.mu.Unlock()
	if len(queues) == 0 {
		return fmt.Errorf("%w: no queue is bound for exchange %q and routing key %q; wait for router.Running()", delivery.ErrUnroutable, exchange, s.routingKey)
	}
	for _, name := range queues {
		s.record = delivery.ResumeRecord(name, s.headers.Get)
		p.push(name, s)
	}
	return nil
}

func (p *Pond) push(name string, s stored) {
	p.mu.Lock()
	defer p.mu.Unlock()
	q := p.queues[name]
	q.ready = append(q.ready, s)
	close(q.arrival)
	q.arrival = make(chan struct{})
}

// pop returns a channel to wait on instead, if the queue is empty.
func (p *Pond) pop(name string) (s stored, empty <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	q := p.queues[name]
	if len(q.ready) == 0 {
		return s, q.arrival
	}
	s, q.ready = q.ready[0], q.ready[1:]
	return s, nil
}

func (p *Pond) after(delay time.Duration, do func()) {
	time.AfterFunc(delay, func() {
		if p.life.Err() == nil {
			do()
		}
	})
}
