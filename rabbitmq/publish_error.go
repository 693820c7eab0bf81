package rabbitmq

import (
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/scheduler"
)

// The ways in which the broker can fail a publish. Each error adds the broker's own reason.
var (
	// ErrUnroutable means that no queue took the message.
	ErrUnroutable = scheduler.ErrUnroutable
	// ErrRefused means that the broker nacked the message, or closed the channel over it.
	ErrRefused = confirm.ErrRefused
	// ErrUnconfirmed means that no answer came in time, so the message may or may not have arrived.
	ErrUnconfirmed = confirm.ErrUnconfirmed
)

// PublishError lists the messages of one Publish call that are not known to have arrived.
// It matches each of their errors.
type PublishError struct {
	Topic  string
	Failed []PublishFailure
}

// PublishFailure is one message that can be published again, and why it must be.
type PublishFailure struct {
	Message *message.Message
	Err     error
}

func (e *PublishError) Error() string {
	first, others := e.Failed[0], ""
	if len(e.Failed) > 1 {
		others = fmt.Sprintf(" (and %d more)", len(e.Failed)-1)
	}
	return fmt.Sprintf("publish message %.60q%s to topic %q: %v", first.Message.UUID, others, e.Topic, first.Err)
}

// Unwrap returns each message's error.
func (e *PublishError) Unwrap() []error {
	errs := make([]error, len(e.Failed))
	for i, failure := range e.Failed {
		errs[i] = failure.Err
	}
	return errs
}
