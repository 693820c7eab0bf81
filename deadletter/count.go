package deadletter

import (
	"context"
	"errors"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/topology"
)

// A queue whose every answer is slow for this long is taken to be stalled.
const promptWithin = time.Second

// proof says how far to go to tell an empty queue from a stalled one, which a passive declare cannot.
type proof bool

const (
	// A work queue is not ours to consume from, a suspect's deliveries count as crashes, and the rungs are too many.
	byAsking proof = false
	// A consumer takes nothing from a queue that is empty, and is refused by one with no leader.
	byConsuming proof = true
)

// optional is the depth of a queue that may well not exist.
func (s *survey) optional(ctx context.Context, name string, how proof) Depth {
	if s.missingQueues.recent(name) {
		return Depth{Name: name}
	}
	depth := s.depth(ctx, name, how)
	if s.partial && s.err == nil {
		s.missingQueues.note(name, depth.Exists)
	}
	return depth
}

func (s *survey) depth(ctx context.Context, name string, how proof) Depth {
	listed, ok := s.listed[name]
	if s.err != nil || (!ok && !s.partial) {
		return Depth{Name: name}
	}
	if s.ch == nil || s.ch.IsClosed() { // as a missing queue leaves it
		if s.ch, s.err = s.conn.Channel(); s.err != nil {
			return Depth{Name: name}
		}
	}
	q, err := s.count(ctx, name, listed, how)
	depth := Depth{
		Name: name, Exists: true, Messages: q.Messages, Consumers: q.Consumers, Held: orZero(listed.Held),
		HeldUnknown: s.partial || listed.Held == nil && listed.Arguments["x-dead-letter-strategy"] == "at-least-once",
	}
	switch {
	case link.HasCode(err, amqp091.ResourceLocked): // another connection's exclusive queue
		depth.Messages, depth.Unknown = orZero(listed.Messages), listed.Messages == nil
	case errors.Is(err, ErrStalled):
		depth.Unknown, depth.HeldUnknown = true, true
	case errors.Is(err, topology.ErrMissing):
		return Depth{Name: name}
	case err != nil:
		s.err = err
	}
	return depth
}

func (s *survey) count(ctx context.Context, name string, listed management.Queue, how proof) (amqp091.Queue, error) {
	if err := ctx.Err(); err != nil {
		return amqp091.Queue{}, err
	}
	q, err := countQueue(s.ch, name, promptWithin)
	if err != nil || q.Messages > 0 || q.Consumers > 0 || listed.Type == "classic" {
		return q, err
	}
	// A queue that has stopped keeps its last statistics, so any that disagree cast doubt on the zeros.
	// In a delay queue they mostly just lag.
	down := listed.State == "down" || listed.State == "minority"
	disagrees := orZero(listed.Messages) > orZero(listed.Held) || orZero(listed.Consumers) > 0
	switch {
	case how == byConsuming && (down || disagrees || listed.Messages == nil):
		return s.recounter.recount(ctx, q)
	case down, disagrees && listed.Arguments["x-message-ttl"] == nil:
		return q, ErrStalled
	}
	return q, nil
}

func orZero(n *int) int {
	if n == nil {
		return 0
	}
	return *n
}
