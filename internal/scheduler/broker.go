package scheduler

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Source is what a transport knows about one delivery.
type Source struct {
	// Broker is nil where the transport cannot store copies.
	Broker Broker
	Record delivery.Record
	// Bounced marks a message that this queue gave up only moments ago. A poison action that
	// routes back to its own queue would otherwise spin.
	Bounced bool
	// MovedBack marks a parked message that a shovel, say, has returned to its queue.
	MovedBack bool
	// Redelivered marks a message that was delivered before and left unsettled.
	Redelivered bool
	// HasPriority marks one that could overtake others in a queue.
	HasPriority bool
	// Fingerprint is the same on each delivery of one stored message. Order stores keep it.
	Fingerprint uint64
}

// Broker is what a transport does for one delivery. Each copy is made from the message
// as received, carries the given record, and is safely stored when the call returns nil.
type Broker interface {
	// Received returns a fresh copy of the message as it arrived.
	Received() *message.Message
	Properties() Properties
	// Delay stores a copy that returns to this queue alone, no sooner than the wait.
	Delay(ctx context.Context, wait Wait, record delivery.Record) error
	// Park stores a copy in the queue's dead-letter queue.
	Park(ctx context.Context, record delivery.Record) error
	// Reject sends a copy to a dead-letter exchange: the work queue's own if exchange is empty.
	Reject(ctx context.Context, exchange string, record delivery.Record) error
}

// Properties is what a Watermill message does not show of a message as it was first published.
type Properties struct {
	Exchange, RoutingKey, MessageID, CorrelationID, Type, ReplyTo string
	Timestamp                                                     time.Time
	// Headers may be nil if the message's metadata is sure to have them all.
	Headers map[string]any
}

// Wait is how long a copy stays away.
type Wait struct {
	Delay time.Duration
	// Listed marks a delay that a policy lists, which is worth a queue of its own.
	Listed bool
	// Backlog, if set, is the queue of a [Backlogger] in which to wait. Delay is then only a guess.
	Backlog int
	// InPlace keeps the delivery, and holds up its queue, where the settler can.
	InPlace bool
	// OnConfirmed, if set, may be called once the broker has the copy, if the copy is not safe until later.
	OnConfirmed func()
}

// ShortWait is the shortest wait that every queue has a tier for.
func ShortWait() Wait { return Wait{Delay: span.ShortPutOff, Listed: true} }

var (
	// ErrNoBroker means the message came from a subscriber that cannot store copies.
	ErrNoBroker = errors.New("this message's subscriber cannot delay or park it; use the pond's subscriber, or delivery.Topics")
	// ErrTooLarge means the message's headers leave no room for the record.
	ErrTooLarge = errors.New("headers too large")
	// ErrUnroutable means the broker has no queue for a message.
	ErrUnroutable = errors.New("unroutable")
	// ErrInterrupted leaves a message with the broker, with no retry spent. It matches
	// context.Canceled, which the router does not log.
	ErrInterrupted = fmt.Errorf("interrupted; the message returns to its queue: %w", context.Canceled)

	// ErrGoexit is the failure of a call that never returned.
	ErrGoexit = errors.New("the handler called runtime.Goexit, as t.FailNow does")

	errHandlerNacked = errors.New("the handler called Nack")
	errNackedOutside = errors.New("nacked: a middleware in front of Millpond's failed, and the router's log has its error")
)
