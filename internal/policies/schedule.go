package policies

import (
	"context"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/cancellation"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/scheduler"
)

// Schedules returns the schedule header of each of the delayed messages, by which
// Pond.Cancel knows it. It is for a transport to call as it publishes them.
func (p *Set) Schedules(vhost, topic string, delayed []*message.Message) []string {
	keys := make([]string, len(delayed))
	for i, msg := range delayed {
		keys[i] = cancellation.Key(vhost, topic, msg.UUID)
	}
	ctx, cancel := context.WithTimeout(context.Background(), cancelReadTimeout)
	defer cancel()
	last, err := lastCancelled(ctx, p.CancelStores(), keys...)
	if err != nil {
		p.config.Logger.Warn("cannot read cancellations; the clock alone tells a rescheduled message from a cancelled one", "topic", topic, "error", err)
	}
	schedules := make([]string, len(delayed))
	for i, msg := range delayed {
		stamp := cancellation.Parse(msg.Metadata[header.Schedule]) // from when it entered an outbox
		if stamp.Key != keys[i] {
			stamp = cancellation.NewStamp(keys[i], last[i])
		}
		schedules[i] = stamp.String()
	}
	return schedules
}

// KeepDelays is Pond.KeepDelays in one vhost.
func (p *Set) KeepDelays(vhost string, pub message.Publisher) message.Publisher {
	return delayKeeper{pub, p, vhost}
}

type delayKeeper struct {
	message.Publisher
	policies *Set
	vhost    string
}

func (k delayKeeper) Publish(topic string, messages ...*message.Message) error {
	messages = slices.Clone(messages)
	var delayed []*message.Message
	for i, msg := range messages {
		wait, _, err := scheduler.TakeDelay(msg)
		if err != nil { // in the outbox, it would stop the forwarder
			return fmt.Errorf("publish message %.60q to topic %q: %w", msg.UUID, topic, err)
		}
		if wait == 0 {
			continue
		}
		msg = msg.CopyWithContext() // the caller may publish its own again, after a cancel
		if msg.Metadata[delay.DelayedUntilKey] == "" {
			delay.Message(msg, delay.For(wait))
		}
		messages[i], delayed = msg, append(delayed, msg)
	}
	if len(delayed) > 0 {
		for i, schedule := range k.policies.Schedules(k.vhost, topic, delayed) {
			delayed[i].Metadata[header.Schedule] = schedule
		}
	}
	return k.Publisher.Publish(topic, messages...)
}
