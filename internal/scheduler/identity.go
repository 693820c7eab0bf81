package scheduler

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"uuid"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond/internal/cancellation"
	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Identity is what a message has in common with its duplicates, and with nothing else. It is
// empty if the message has neither a UUID nor a correlation ID. docs/dedup.md has the rules,
// and the digest is a stored format.
func (d *Delivery) Identity(msg *message.Message) string {
	p := d.Properties()
	correlationID := cmp.Or(middleware.MessageCorrelationID(msg), p.CorrelationID)
	stamp := msg.Metadata[delivery.CauseKey]
	var id, messageID, timestamp string
	switch {
	case stamp != "" && msg.Metadata[originForKey] == originFor(msg): // a returned output, whose IDs are fresh on each run
	case msg.UUID != "":
		id, messageID = msg.UUID, p.MessageID
		if !isCounted(stamp) {
			stamp = ""
		}
	case correlationID == "":
		return ""
	case !p.Timestamp.IsZero():
		timestamp = strconv.FormatInt(p.Timestamp.Unix(), 10)
	}
	fields := append(make([]string, 0, 32), d.Subscription.Scope(), "id-and-content",
		id, messageID, stamp, correlationID, timestamp, p.Type, p.Exchange, p.RoutingKey, p.ReplyTo)
	if follows := cancellation.Parse(d.Record.Schedule).Follows; follows != 0 { // rescheduled, so no resend of the first
		fields = append(fields, strconv.FormatInt(follows, 10))
	}
	return digest.Of(msg.Payload, appendContent(fields, msg, p.Headers)...)
}

// appendContent appends the name and value of each header of the user's, in order of name.
func appendContent(fields []string, msg *message.Message, headers map[string]any) []string {
	names := make([]string, 0, 16)
	for name := range msg.Metadata {
		if isContent(name) && name != middleware.CorrelationIDMetadataKey {
			names = append(names, name)
		}
	}
	for name, value := range headers { // those that the marshaler has left out, but for the UUID's own
		if _, shown := msg.Metadata[name]; !shown && isContent(name) && value != any(msg.UUID) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, name := range names {
		value, shown := msg.Metadata[name]
		if !shown {
			value = fmt.Sprintf("%#v", headers[name])
		}
		fields = append(fields, name, value)
	}
	return fields
}

// These change in transit: ours, Watermill's, the broker's, and the trace context of the common tracers.
var transitPrefixes = []string{
	"millpond-", "_watermill_delayed_", "_watermill_amqp_redelivered",
	"x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count", "x-received-from", "x-shovelled", "x-opt-",
	"x-b3-", "x-datadog-", "ot-tracer-",
}

func isContent(header string) bool {
	switch header = strings.ToLower(header); header {
	case "traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "sentry-trace", "newrelic", "diagnostic-id",
		"elastic-apm-traceparent", "x-amzn-trace-id", "x-cloud-trace-context", "x-delay", "timestamp_in_ms":
		return false
	}
	return !slices.ContainsFunc(transitPrefixes, func(prefix string) bool { return strings.HasPrefix(header, prefix) })
}

// Identify tells the delivery the dedup key of its message, so that a resend has the same outputs.
func (d *Delivery) Identify(key string) { d.identity = key }

// InputIdentity names the message being handled, alike on each of its deliveries as far as can be told.
func (d *Delivery) InputIdentity() string {
	if d.identity == "" {
		d.identity = d.Identity(d.Received())
	}
	if d.identity == "" {
		d.identity = uuid.New().String() // a repeat is safer than a false match
	}
	return d.identity
}
