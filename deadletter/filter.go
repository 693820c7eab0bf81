package deadletter

import (
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/payload"
	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/internal/wire"
)

// Filter selects the messages that meet all its set fields. Its zero value selects every message.
// The fields from IDs to Body ignore letter case and surrounding spaces. One that holds only
// spaces matches nothing.
type Filter struct {
	// IDs are values of [Message.ID] or [Message.UUID]. Reading stops once each has been found as an ID.
	// If one matches nothing, the rest are dealt with, and then the error matches [ErrNotFound].
	IDs []string
	// Cause is a [Group.Key].
	Cause string
	// Handler is a handler's whole name.
	Handler string
	// Queue is a work queue's whole name, for a source that several share.
	Queue string
	// Error is text in the reason.
	Error string
	// CorrelationID is the AMQP property, or Watermill's correlation_id metadata.
	CorrelationID string
	// MessageID is the AMQP property, or Watermill's UUID.
	MessageID string
	// Headers maps names to whole values, compared as text. An empty value matches any.
	Headers map[string]string
	// Body is text in the body, or in the first 16 MiB that a compressed body expands to.
	// It is also found where JSON has escaped it.
	Body string
	// OrderKey is the key of an ordered queue, exactly; see [Message.OrderKey].
	OrderKey string
	// Since and Until bound the time of parking; Until is not included. A message with no such time meets neither.
	Since, Until time.Time
	// Limit stops reading after this many matches. Zero means no limit.
	Limit int

	confirmed *confirmation
	// where is asked last, and once for each message.
	where func(*Message) bool
}

type confirmation struct {
	count int
	asOf  time.Time
}

// Confirmed holds a replay or a purge to a count that someone agreed to. The filter that it
// returns selects at most count messages, and none parked after asOf, the time of counting.
// A message with no parking time is held by the count alone.
func (f Filter) Confirmed(count int, asOf time.Time) Filter {
	f.Limit, f.confirmed = count, &confirmation{count, asOf}
	return f
}

// SelectsAll reports whether every message matches, leaving Limit aside.
func (f Filter) SelectsAll() bool {
	return len(f.IDs)+len(f.Headers) == 0 && f.Cause+f.Handler+f.Queue+f.Error+f.CorrelationID+f.MessageID+f.Body+f.OrderKey == "" &&
		f.Since.IsZero() && f.Until.IsZero() && f.confirmed == nil && f.where == nil
}

// matches tests the cheapest fields first.
func (f *Filter) matches(m *Message) bool {
	switch {
	case len(f.IDs) > 0 && !slices.ContainsFunc(f.IDs, func(id string) bool { return isAnyOf(id, m.ID, m.UUID) }),
		f.confirmed != nil && (f.confirmed.count == 0 || m.Parked.After(f.confirmed.asOf)),
		!f.Since.IsZero() && m.Parked.Before(f.Since),
		!f.Until.IsZero() && (m.Parked.IsZero() || !m.Parked.Before(f.Until)),
		f.OrderKey != "" && m.OrderKey != ticket.Key(f.OrderKey),
		f.Handler != "" && !isAnyOf(f.Handler, m.Handler),
		f.Queue != "" && !isAnyOf(f.Queue, m.Queue),
		f.MessageID != "" && !isAnyOf(f.MessageID, m.MessageId, m.UUID),
		f.CorrelationID != "" && !isAnyOf(f.CorrelationID, m.CorrelationId, wire.Text(m.Headers[middleware.CorrelationIDMetadataKey])),
		!f.matchesHeaders(m),
		f.Error != "" && !contains(m.Reason, f.Error),
		f.Cause != "" && !isAnyOf(f.Cause, m.CauseKey()),
		f.Body != "" && !bodyContains(m, f.Body):
		return false
	}
	return f.where == nil || f.where(m)
}

// matchesHeaders also looks among those that parking added.
func (f *Filter) matchesHeaders(m *Message) bool {
	for name, value := range f.Headers {
		if !hasHeader(m.Headers, name, value) && !hasHeader(m.stored.Headers, name, value) {
			return false
		}
	}
	return true
}

func hasHeader(headers amqp091.Table, name, value string) bool {
	for key, held := range headers {
		if isAnyOf(name, key) && (value == "" || isAnyOf(value, wire.Text(held))) {
			return true
		}
	}
	return false
}

func bodyContains(m *Message, sought string) bool {
	text := string(payload.Decompress(m.Body, m.ContentEncoding, payload.MaxSearched).Bytes)
	return contains(text, sought) || (strings.Contains(text, `\`) && contains(payload.Unescape(text), sought))
}

func isAnyOf(sought string, values ...string) bool {
	sought = strings.TrimSpace(sought)
	return sought != "" && slices.ContainsFunc(values, func(value string) bool { return strings.EqualFold(strings.TrimSpace(value), sought) })
}

func contains(text, sought string) bool {
	sought = strings.TrimSpace(sought)
	return sought != "" && strings.Contains(strings.ToUpper(text), strings.ToUpper(sought))
}
