package delivery

import (
	"strconv"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/millpond-go/millpond/internal/digest"
)

// CauseKey is the metadata key of an output's cause stamp: which input it came from, and
// which of that run's equal outputs it is. Dedup keys include it, so equal messages with
// different causes stay distinct while a re-run's outputs match the first run's.
const CauseKey = "millpond-cause"

// TypeKey is the metadata key under which Watermill's cqrs names a message's type.
const TypeKey = "name"

type causes struct {
	identity string
	repeats  map[string]int
	stamps   map[stamped]string
}

type stamped struct {
	topic string
	msg   *message.Message
}

// Stamp marks a message that is published with a handler's context as caused by that
// handler's input. The pond's publisher calls it; decorate any other with [StampCauses].
func Stamp(topic string, msg *message.Message) {
	if d := From(msg.Context()); d != nil {
		d.stamp(topic, msg)
	}
}

// StampCauses makes pub stamp what handlers publish through it.
func StampCauses(pub message.Publisher) message.Publisher { return stamper{pub} }

type stamper struct{ message.Publisher }

func (s stamper) Publish(topic string, messages ...*message.Message) error {
	for _, msg := range messages {
		Stamp(topic, msg)
	}
	return s.Publisher.Publish(topic, messages...)
}

// Identify tells the delivery the dedup key of its message, so that a resend has the same outputs.
func (d *Delivery) Identify(key string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.causes.identity = key
}

// Identity names the message in hand, alike on each of its deliveries as far as can be told.
func (d *Delivery) Identity() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.identity()
}

// Rerun starts the count of equal outputs again, for another call within one delivery.
func (d *Delivery) Rerun() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.causes = causes{identity: d.causes.identity}
}

func (d *Delivery) identity() string {
	if d.causes.identity == "" {
		if input := d.Received(); input.UUID == "" {
			d.causes.identity = uuid.NewString() // a repeat is safer than a false match
		} else {
			d.causes.identity = digest.Of(input.Payload, input.UUID, input.Metadata.Get(CauseKey))
		}
	}
	return d.causes.identity
}

// stamp takes the empty topic for a returned output.
func (d *Delivery) stamp(topic string, msg *message.Message) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c := &d.causes
	if _, returned := c.stamps[stamped{"", msg}]; returned {
		return // the router is publishing it
	}
	if c.stamps == nil {
		c.repeats, c.stamps = map[string]int{}, map[stamped]string{}
	}
	stamp, resent := c.stamps[stamped{topic, msg}]
	if !resent {
		cause := digest.Of(msg.Payload, d.Subscription.Queue, d.identity(), topic, msg.Metadata.Get(TypeKey))
		stamp = cause + "." + strconv.Itoa(c.repeats[cause])
		c.repeats[cause]++
		c.stamps[stamped{topic, msg}] = stamp
	}
	if msg.Metadata == nil {
		msg.Metadata = message.Metadata{}
	}
	msg.Metadata.Set(CauseKey, stamp)
}
