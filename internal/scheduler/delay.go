package scheduler

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/span"
)

// Watermill keeps the context key of delay.WithContext private. Its own decorator, which
// cannot fail as set up here, copies the value into metadata.
var contextDelay, _ = delay.NewPublisher(nowhere{}, delay.PublisherConfig{AllowNoDelay: true})

type nowhere struct{}

func (nowhere) Publish(string, ...*message.Message) error { return nil }
func (nowhere) Close() error                              { return nil }

// TakeDelay returns how long a publisher must hold msg back, by Watermill's delay metadata
// or context, and the message to send. That is a copy without the metadata, if there was
// any, so that forwarding it does not delay it again.
func TakeDelay(msg *message.Message) (time.Duration, *message.Message, error) {
	asked := msg.Metadata
	if asked[delay.DelayedForKey] != "" || asked[delay.DelayedUntilKey] != "" {
		msg = msg.CopyWithContext()
		delete(msg.Metadata, delay.DelayedForKey)
		delete(msg.Metadata, delay.DelayedUntilKey)
	} else if ctx := msg.Context(); ctx != context.Background() {
		probe := &message.Message{Metadata: message.Metadata{}}
		probe.SetContext(ctx)
		if err := contextDelay.Publish("", probe); err != nil {
			return 0, nil, err
		}
		asked = probe.Metadata
	}
	wait, err := remaining(asked[delay.DelayedForKey], asked[delay.DelayedUntilKey])
	if wait > span.Max {
		err = fmt.Errorf("a delay of %s is too long; the limit is a year (%s)", wait.Round(time.Second), span.Format(span.Max))
	}
	return wait, msg, err
}

// remaining is never too short. The duration is exact but may have been set a while ago,
// and the deadline was cut to a whole second, so each is an upper bound.
func remaining(duration, deadline string) (wait time.Duration, err error) {
	if duration != "" {
		if wait, err = span.Parse(duration); err != nil {
			return 0, fmt.Errorf("metadata %s: %w", delay.DelayedForKey, err)
		}
	}
	if deadline == "" {
		return wait, nil
	}
	due, err := time.Parse(time.RFC3339, deadline)
	switch {
	case err != nil:
		return 0, fmt.Errorf("metadata %s: %.40q is not an RFC 3339 time", delay.DelayedUntilKey, deadline)
	case duration == "":
		return time.Until(due), nil
	}
	return min(wait, time.Until(due.Add(time.Second))), nil
}
