package scheduler

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// originForKey ties a returned output's stamp to its UUID. A stamp that was merely copied
// to another message, along with the rest of the metadata, then stands in for nothing.
const originForKey = header.Origin + "-for"

func originFor(msg *message.Message) string { return "uuid:" + msg.UUID }

// isCounted tells the stamp of a returned output, or any from format version 1. It may be all
// that sets its message apart from an equal one with the same UUID.
func isCounted(stamp string) bool { return strings.Contains(stamp, ".") }

// outputs follows the publishing of what a handler returned.
type outputs struct {
	topic      string // empty if it returned nothing
	taken      bool   // by a publisher that reports to us
	publishing int
	err        error
}

// failure is the likeliest reason for the router's nack, if the handler returned anything.
func (o outputs) failure() error {
	if o.topic == "" || o.taken {
		return o.err
	}
	return fmt.Errorf("nacked: the outputs could not be published to topic %s, and the router's log has the error", o.topic)
}

type outputKey struct{}

// outputContext marks a returned output. It is never cancelled, as a Timeout or a lease
// may have cancelled the handler's context by the time the router publishes.
type outputContext struct {
	context.Context
	delivery *Delivery
	stamp    string
}

func (c *outputContext) Value(key any) any {
	if key == (outputKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// markOutputs stamps each output with its input, and with which of this run's equal outputs it is.
func (d *Delivery) markOutputs(messages []*message.Message) {
	var state outputs
	if len(messages) > 0 {
		state.topic = strconv.Quote(message.PublishTopicFromCtx(d.msg.Context()))
		repeats := map[string]int{}
		for _, msg := range messages {
			origin := d.originOf(msg)
			stamp := origin + "." + strconv.Itoa(repeats[origin])
			repeats[origin]++
			setStamp(msg, stamp)
			msg.Metadata[originForKey] = originFor(msg)
			msg.SetContext(&outputContext{&deliveryContext{Context: context.WithoutCancel(msg.Context()), delivery: d}, d, stamp})
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.outputs = state
}

// originOf is part of stored dedup keys. For an output with no header but its type and correlation
// ID, it is the digest of format version 1, whose third field is empty.
func (d *Delivery) originOf(output *message.Message) string {
	const typeKey = "name"
	rest := &message.Message{Metadata: maps.Clone(output.Metadata)}
	delete(rest.Metadata, typeKey)
	fields := []string{d.Subscription.Queue, d.InputIdentity(), "", output.Metadata[typeKey]}
	return digest.Of(output.Payload, appendContent(fields, rest, nil)...)
}

// setStamp gives msg metadata of its own, which a handler may have shared among its messages.
func setStamp(msg *message.Message, stamp string) {
	metadata := make(message.Metadata, len(msg.Metadata)+2)
	maps.Copy(metadata, msg.Metadata)
	metadata[delivery.CauseKey] = stamp
	msg.Metadata = metadata
}

// OutputOf returns the delivery whose handler returned msg, or nil.
func OutputOf(msg *message.Message) *Delivery {
	if c, ok := msg.Context().Value(outputKey{}).(*outputContext); ok && c.stamp == msg.Metadata[delivery.CauseKey] {
		return c.delivery
	}
	return nil
}

// Publishing must come before a message is published with a handler's context. It reports
// whether the handler returned the message, and if so [Delivery.Published] must follow.
// A message that the handler publishes by itself gets a stamp that matches only its own resend.
func (d *Delivery) Publishing(msg *message.Message) (isOutput bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if OutputOf(msg) == d {
		d.outputs.taken = true
		d.outputs.publishing++
		d.notify()
		return true
	}
	stamp := uuid.New().String()
	if msg.UUID != "" {
		stamp = digest.Of(msg.Payload, appendContent([]string{msg.UUID}, msg, nil)...)
	}
	if msg.Metadata[delivery.CauseKey] != stamp {
		setStamp(msg, stamp)
		delete(msg.Metadata, originForKey)
	}
	return false
}

// Published gives the result of publishing an output, which the router would keep to itself.
func (d *Delivery) Published(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.outputs.publishing--
	d.outputs.err = err
	d.notify()
}

// OutputCtx ends when there is no more point in sending an output again.
func (d *Delivery) OutputCtx() context.Context {
	if s := d.Subscription.scheduler; s != nil {
		return s.handlerCtx // not the channel's: the redelivery waits for this call
	}
	return d.settler.copyCtx()
}

// ParkOutput has keep store a message that its topic did not take, and reports that.
func (s *Subscription) ParkOutput(topic string, msg *message.Message, cause error, keep func(delivery.Record) error) error {
	cause = fmt.Errorf("cannot publish to topic %q: %w", topic, cause)
	record := s.parked(WithFailure(delivery.Record{Queue: s.Queue}, cause), cause)
	record.Topic = topic
	if err := keep(record); err != nil {
		return err
	}
	s.Report(delivery.Outcome{Kind: delivery.OutputParked, Message: msg, Err: cause, Started: time.Now()})
	return nil
}
