// Package archive is the lossless JSON form of an AMQP message, in export files and in the
// dead-letter table. It is a stored format; docs/formats.md describes it.
package archive

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/wire"
)

// A line is written in the oldest version that can hold it, so that a program that would
// replay an output to the work queue refuses it.
const (
	firstVersion  = 1
	outputVersion = 2
	newestVersion = outputVersion
)

// Line is one message of an export file.
type Line struct {
	Version whole `json:"version"`
	Summary
	Envelope
	Body *Text `json:"body"`
}

// Summary repeats what the headers say, for people and jq. Import does not use it.
type Summary struct {
	ID      string    `json:"id"`
	UUID    string    `json:"uuid"`
	Queue   string    `json:"queue"`
	Handler string    `json:"handler"`
	Reason  string    `json:"reason"`
	Cause   string    `json:"cause"`
	Retries int       `json:"retries"`
	Parked  time.Time `json:"parked,omitzero"`
	Output  *route    `json:"output,omitempty"`
}

type route struct {
	Exchange   Text `json:"exchange"`
	RoutingKey Text `json:"routing_key"`
}

// Envelope is all of a message but its body.
type Envelope struct {
	Exchange   Text       `json:"exchange"`
	RoutingKey Text       `json:"routing_key"`
	Properties properties `json:"properties"`
	// Headers is in the form that encodeTable gives.
	Headers map[string]any `json:"headers"`
}

type properties struct {
	ContentType     Text   `json:"content_type,omitempty"`
	ContentEncoding Text   `json:"content_encoding,omitempty"`
	DeliveryMode    octet  `json:"delivery_mode,omitempty"`
	Priority        octet  `json:"priority,omitempty"`
	CorrelationID   Text   `json:"correlation_id,omitempty"`
	ReplyTo         Text   `json:"reply_to,omitempty"`
	Expiration      Text   `json:"expiration,omitempty"`
	MessageID       Text   `json:"message_id,omitempty"`
	Timestamp       *whole `json:"timestamp,omitempty"`
	Type            Text   `json:"type,omitempty"`
	UserID          Text   `json:"user_id,omitempty"`
	AppID           Text   `json:"app_id,omitempty"`
}

// NewLine returns d with no Summary.
func NewLine(d amqp091.Delivery) (Line, error) {
	envelope, err := NewEnvelope(d)
	return Line{Version: firstVersion, Envelope: envelope, Body: new(Text(d.Body))}, err
}

// MarkOutput says that the message is a handler's output, and where it was going.
func (l *Line) MarkOutput(exchange, routingKey string) {
	l.Version, l.Output = outputVersion, &route{Text(exchange), Text(routingKey)}
}

// NewEnvelope leaves out the delivery counts, which each reading changes.
func NewEnvelope(d amqp091.Delivery) (Envelope, error) {
	headers, err := encodeTable(d.Headers)
	delete(headers, "x-delivery-count")
	delete(headers, "x-acquired-count")
	e := Envelope{Exchange: Text(d.Exchange), RoutingKey: Text(d.RoutingKey), Headers: headers, Properties: properties{
		ContentType: Text(d.ContentType), ContentEncoding: Text(d.ContentEncoding), DeliveryMode: octet(d.DeliveryMode),
		Priority: octet(d.Priority), CorrelationID: Text(d.CorrelationId), ReplyTo: Text(d.ReplyTo), Expiration: Text(d.Expiration),
		MessageID: Text(d.MessageId), Type: Text(d.Type), UserID: Text(d.UserId), AppID: Text(d.AppId),
	}}
	if !d.Timestamp.IsZero() {
		e.Properties.Timestamp = new(whole(d.Timestamp.Unix()))
	}
	return e, err
}

// Delivery puts the message together again.
func (e Envelope) Delivery(body []byte) (amqp091.Delivery, error) {
	headers, err := decodeTable(e.Headers)
	if err != nil {
		return amqp091.Delivery{}, fmt.Errorf("header %w", err)
	}
	p := e.Properties
	d := amqp091.Delivery{
		Exchange: string(e.Exchange), RoutingKey: string(e.RoutingKey), Headers: headers, Body: body,
		ContentType: string(p.ContentType), ContentEncoding: string(p.ContentEncoding), DeliveryMode: uint8(p.DeliveryMode),
		Priority: uint8(p.Priority), CorrelationId: string(p.CorrelationID), ReplyTo: string(p.ReplyTo), Expiration: string(p.Expiration),
		MessageId: string(p.MessageID), Type: string(p.Type), UserId: string(p.UserID), AppId: string(p.AppID),
	}
	if p.Timestamp != nil {
		d.Timestamp = time.Unix(int64(*p.Timestamp), 0)
	}
	if d.DeliveryMode > amqp091.Persistent {
		return d, errors.New("delivery_mode must be 1 (transient) or 2 (persistent)")
	}
	return d, nil
}

// Delivery is p as it would arrive by a route.
func Delivery(exchange, routingKey string, p amqp091.Publishing) amqp091.Delivery {
	return amqp091.Delivery{
		Exchange: exchange, RoutingKey: routingKey,
		Headers: p.Headers, ContentType: p.ContentType, ContentEncoding: p.ContentEncoding,
		DeliveryMode: p.DeliveryMode, Priority: p.Priority, CorrelationId: p.CorrelationId,
		ReplyTo: p.ReplyTo, Expiration: p.Expiration, MessageId: p.MessageId, Timestamp: p.Timestamp,
		Type: p.Type, UserId: p.UserId, AppId: p.AppId, Body: p.Body,
	}
}

// Fingerprint digests a message's content together with more fields. It leaves out the
// headers that the broker adds or drops on the way.
func Fingerprint(p amqp091.Publishing, more ...string) string {
	fields := append(more[:len(more):len(more)], p.ContentType, p.ContentEncoding, p.CorrelationId, p.ReplyTo, p.MessageId,
		p.Type, p.AppId, strconv.FormatInt(p.Timestamp.Unix(), 10), strconv.Itoa(int(p.Priority)))
	for _, key := range slices.Sorted(maps.Keys(p.Headers)) {
		if !wire.IsBrokers(key) && key != "BCC" {
			fields = append(fields, key, wire.Text(p.Headers[key]))
		}
	}
	return digest.Of(p.Body, fields...)
}
