package delivery

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Broker is what a transport does for one delivery. Each copy is made from the message
// as received, carries the given record, and is safely stored when the call returns nil.
type Broker interface {
	// Received returns a fresh copy of the message as it arrived.
	Received() *message.Message
	// Delay stores a copy that returns to this queue alone, no sooner than the wait.
	Delay(ctx context.Context, wait Wait, record Record) error
	// Park stores a copy in the queue's dead-letter queue.
	Park(ctx context.Context, record Record) error
	// Reject sends a copy to a dead-letter exchange: the work queue's own if exchange is empty.
	Reject(ctx context.Context, exchange string, record Record) error
	// Returning reports that the original goes back to its queue whatever the handler
	// does, because the subscriber is closing or has lost its channel.
	Returning() bool
}

// Wait is how long a copy stays away.
type Wait struct {
	Delay time.Duration
	// Listed marks a delay that a policy lists, which is worth a queue of its own.
	Listed bool
}

var (
	// ErrNoBroker means the message came from a subscriber that cannot store copies.
	ErrNoBroker = errors.New("this message's subscriber cannot delay or park it; use the pond's subscriber, or delivery.Topics")
	// ErrTooLarge means the message's headers leave no room for the record.
	ErrTooLarge = errors.New("headers too large")
	// ErrUnroutable means the broker has no queue for a message.
	ErrUnroutable = errors.New("unroutable")
	// ErrNacked is the failure of a message that was nacked rather than failed with an error.
	ErrNacked = errors.New("nacked: the handler called Nack, or its outputs could not be published")
	// ErrInterrupted leaves a message with the broker, with no retry spent. It matches
	// context.Canceled, which the router does not log.
	ErrInterrupted = fmt.Errorf("interrupted; the message returns to its queue: %w", context.Canceled)
)
