package delivery

import (
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Kind names what became of a delivery, or of a handler's brake.
type Kind string

// Every delivery that a middleware sees ends in exactly one of these.
const (
	Handled     Kind = "handled"     // the handler succeeded and its outputs were published
	Retried     Kind = "retried"     // it failed and waits for a retry
	Snoozed     Kind = "snoozed"     // the handler asked for it again later
	PutOff      Kind = "put_off"     // it could not be handled or parked now; no retry is spent
	Blocked     Kind = "blocked"     // it waits behind an earlier message of its key
	Limited     Kind = "limited"     // its key is over its rate, so it waits; no retry is spent
	Duplicate   Kind = "duplicate"   // it was handled before
	Cancelled   Kind = "cancelled"   // it was a delayed message, and its publish has been cancelled
	Parked      Kind = "parked"      // given up and kept: in the DLQ, a table or a topic
	Discarded   Kind = "discarded"   // given up and dropped
	Rejected    Kind = "rejected"    // given up and sent to a dead-letter exchange
	Requeued    Kind = "requeued"    // given up, and its schedule starts again
	Interrupted Kind = "interrupted" // left with the broker, which delivers it again
)

// OutputParked is about a message that a handler returned and that no queue took. The handler's
// own message goes on to an outcome of its own.
const OutputParked Kind = "output_parked"

// OrderLost comes with no message. It is about a key that goes on without a message that has
// vanished, or with one whose place is no longer known. Its error names the key.
const OrderLost Kind = "order_lost"

// These two come with no message. They are about a handler whose brake is engaged or whose dedup
// store is down, or about a queue that is paused for every instance, and then name no handler.
const (
	Paused  Kind = "paused"
	Resumed Kind = "resumed"
)

// Outcome is one report to the hook.
type Outcome struct {
	Kind    Kind
	Handler string
	Queue   string
	// Message is the message as the handler left it. It is nil for Paused and Resumed.
	Message *message.Message
	// Retry is the retry number of this call: 0 on the first.
	Retry int
	// Delay is how long the message now waits.
	Delay time.Duration
	// Err is the failure behind the outcome, if there is one.
	Err error
	// Started and Duration cover the handler, with any retries in place. Duration is
	// zero if no middleware saw the message.
	Started  time.Time
	Duration time.Duration
	// Due is when this delivery should have returned from its wait, and zero on a first
	// delivery. Started minus Due is its lateness, as far as clocks agree.
	Due time.Time
	// Replayed marks the first delivery of a message sent back from the dead letters.
	Replayed bool
	// Batch is how many messages a batch handler was called with, and zero for any other handler.
	Batch int
	// Throttled is how long a rate limit kept the call from a free slot.
	Throttled time.Duration
}
