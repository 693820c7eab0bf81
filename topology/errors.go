package topology

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

var (
	// ErrDrift matches every [DriftError] and [PolicyError].
	ErrDrift = errors.New("queue exists with other arguments")
	// ErrMissing means that a queue or exchange does not exist.
	ErrMissing = errors.New("does not exist")
)

// DriftError is a queue that exists with other arguments than it should have.
type DriftError struct {
	Queue, Argument string
	// Want is the value asked for, and Got the one the queue has. Either may be "none".
	Want, Got string
}

func (e *DriftError) Error() string {
	return fmt.Sprintf("queue %q exists with %s = %s, but %s is wanted; nothing was changed: "+
		"empty the queue and delete it yourself, or use another name (topology.Scheme) or matching arguments",
		e.Queue, e.Argument, e.Got, e.Want)
}

// Is makes the error match [ErrDrift].
func (e *DriftError) Is(target error) bool { return target == ErrDrift }

var (
	driftArgument = regexp.MustCompile(`inequivalent arg '([^']+)' for queue`)
	driftValues   = regexp.MustCompile(`received (?:none|(?:the value )?'(.*?)'(?: of type '\w+')?) but current is (?:none|(?:the value )?'(.*?)'(?: of type '\w+')?)$`)
)

// Explain turns the broker's refusal to declare queue into a [DriftError] where it is
// one, says what to do about a refusal of non-durable queues, and returns any other error as it is.
func Explain(queue Queue, err error) error {
	refusal, ok := errors.AsType[*amqp091.Error](err)
	if !ok {
		return err
	}
	if strings.Contains(refusal.Reason, "transient_nonexcl_queues") {
		return fmt.Errorf("queue %q is neither durable nor exclusive, which this broker refuses, as RabbitMQ does by default from 4.3. "+
			"Watermill's NewNonDurable presets make such queues: use a NewDurable one, or set AMQP.Queue.Durable or AMQP.Queue.Exclusive. "+
			"Or permit them with deprecated_features.permit.transient_nonexcl_queues = true in rabbitmq.conf (%w)", queue.Name, err)
	}
	argument := driftArgument.FindStringSubmatch(refusal.Reason)
	if argument == nil {
		return err
	}
	// The reply is cut at 255 bytes, so a long name can push the values out of it.
	drift := &DriftError{Queue: queue.Name, Argument: argument[1], Want: "none", Got: "another value (rabbitmqctl list_queues name arguments shows it)"}
	if want, ok := queue.Arguments[drift.Argument]; ok {
		drift.Want = fmt.Sprintf("%q", fmt.Sprint(want))
	}
	if at := driftValues.FindStringSubmatchIndex(refusal.Reason); at != nil {
		value := func(from, to int) string {
			if from < 0 {
				return "none"
			}
			return fmt.Sprintf("%q", refusal.Reason[from:to])
		}
		drift.Want, drift.Got = value(at[2], at[3]), value(at[4], at[5])
	}
	return drift
}
