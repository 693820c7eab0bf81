// Package wire is how Millpond's copies of a message look in AMQP. docs/formats.md describes it.
package wire

import (
	"cmp"
	"maps"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// What a copy cannot safely carry moves into these headers.
const (
	HeaderExchange   = "millpond-exchange"
	HeaderRoutingKey = "millpond-routing-key"
	headerExpiration = "millpond-expiration" // would cut a delay short, and empty a DLQ
	headerUserID     = "millpond-user-id"    // another login's would close the channel
	headerCC         = "millpond-cc"         // would send extra copies
)

// HeaderOutput is "true" on a parked copy of a handler's output. Its [HeaderExchange] and
// [HeaderRoutingKey] are then where it was going.
const HeaderOutput = "millpond-output"

// IsBrokers reports whether the broker writes this header. On a publish, some of them
// jam dead-lettering or have the message dropped as a cycle.
func IsBrokers(key string) bool {
	return key == "x-death" || key == "x-delivery-count" || key == "x-acquired-count" ||
		strings.HasPrefix(key, "x-first-death-") || strings.HasPrefix(key, "x-last-death-")
}

// Original undoes [Copy] and the broker's dead-lettering, for a delivery that belongs to queue.
// Another queue's copy, as read from a shared error queue, keeps its present route and its poison keys.
func Original(d amqp091.Delivery, queue string) amqp091.Delivery {
	if !isCopy(d.Headers) {
		return d
	}
	lookup := Lookup(d.Headers)
	headers := amqp091.Table{}
	for key, value := range d.Headers {
		if !header.IsBookkeeping(key) && !IsBrokers(key) {
			headers[key] = value
		}
	}

	if owner := lookup(header.Queue); owner == queue || owner == "" {
		if _, ok := d.Headers[HeaderRoutingKey]; ok {
			d.Exchange, d.RoutingKey = lookup(HeaderExchange), lookup(HeaderRoutingKey)
		}
		if lookup(header.Parked) != "" {
			DeletePoisonKeys(headers)
		}
	}
	d.Expiration = ownExpiration(d.Headers, d.Expiration)
	if userID := lookup(headerUserID); userID != "" {
		d.UserId = userID
	}
	if cc, ok := d.Headers[headerCC]; ok {
		headers["CC"] = cc
	}
	d.Headers = headers
	return d
}

// ownExpiration tells a message's expiration from that of the delay queue in which its copy waits.
func ownExpiration(headers amqp091.Table, property string) string {
	if _, detached := headers[HeaderRoutingKey]; detached {
		return Text(headers[headerExpiration])
	}
	return cmp.Or(Text(headers[headerExpiration]), property)
}

// DeletePoisonKeys removes the headers that Watermill's PoisonQueue adds, as parking does too.
func DeletePoisonKeys(headers amqp091.Table) {
	for _, key := range []string{middleware.ReasonForPoisonedKey, middleware.PoisonedTopicKey, middleware.PoisonedHandlerKey, middleware.PoisonedSubscriberKey} {
		delete(headers, key)
	}
}

func isCopy(headers amqp091.Table) bool {
	for key := range headers {
		if header.IsBookkeeping(key) {
			return true
		}
	}
	return false
}

// Copy returns a publishing of an [Original] that carries record and is safe in any queue.
func Copy(original amqp091.Delivery, record delivery.Record) amqp091.Publishing {
	p := Detach(Publishing(original), original.Exchange, original.RoutingKey)
	for key, value := range record.Headers() {
		p.Headers[key] = value
	}
	return p
}

// CopyWithin is [Copy] for where the message matters more than what we say about it. If the
// record does not fit, it is cut short or left out. The error says that even that was too large.
func CopyWithin(budget Budget, original amqp091.Delivery, record delivery.Record) (amqp091.Publishing, error) {
	if p := Copy(original, record); Check(p, budget) == nil {
		return p, nil
	}
	record.History, record.Reason = nil, header.Clip(record.Reason, 100)
	if p := Copy(original, record); Check(p, budget) == nil {
		return p, nil
	}
	p := Bare(original)
	return p, Check(p, budget)
}

// Bare returns a publishing of an [Original] with nothing added, for one with no room to spare.
func Bare(original amqp091.Delivery) amqp091.Publishing {
	p := Detach(Publishing(original), "", "")
	maps.DeleteFunc(p.Headers, func(key string, _ any) bool { return header.IsBookkeeping(key) })
	return p
}

// Woken returns a publishing of a waiting copy that is due now.
func Woken(waiting amqp091.Delivery, exchange, routingKey string) amqp091.Publishing {
	p := Detach(Publishing(waiting), exchange, routingKey)
	p.Headers[header.Due] = delivery.Record{Due: time.Now()}.Headers()[header.Due]
	return p
}

// Detach moves a publishing's route, and all else that is unsafe on a detour, into new headers.
func Detach(p amqp091.Publishing, exchange, routingKey string) amqp091.Publishing {
	headers := make(amqp091.Table, len(p.Headers)+12)
	for key, value := range p.Headers {
		switch {
		case key == "CC":
			headers[headerCC] = value
		case key != "BCC" && !IsBrokers(key):
			headers[key] = value
		}
	}
	headers[HeaderExchange], headers[HeaderRoutingKey] = exchange, routingKey
	if expiration := ownExpiration(p.Headers, p.Expiration); expiration != "" {
		headers[headerExpiration] = expiration
	}
	if p.UserId != "" {
		headers[headerUserID] = p.UserId
	}
	p.Headers, p.Expiration, p.UserId = headers, "", ""
	return p
}

// Publishing returns d's body, headers and properties as they are.
func Publishing(d amqp091.Delivery) amqp091.Publishing {
	return amqp091.Publishing{
		Headers: d.Headers, ContentType: d.ContentType, ContentEncoding: d.ContentEncoding,
		DeliveryMode: d.DeliveryMode, Priority: d.Priority, CorrelationId: d.CorrelationId,
		ReplyTo: d.ReplyTo, Expiration: d.Expiration, MessageId: d.MessageId, Timestamp: d.Timestamp,
		Type: d.Type, UserId: d.UserId, AppId: d.AppId, Body: d.Body,
	}
}

// MarkRejected adds the headers that the broker gives a message rejected from queue.
// The shape matters: a malformed x-death stops dead-lettering on a 3.10 node.
func MarkRejected(p amqp091.Publishing, original amqp091.Delivery, queue string) {
	p.Headers["x-death"] = []any{amqp091.Table{
		"count": int64(1), "reason": "rejected", "queue": queue, "time": time.Now(),
		"exchange": original.Exchange, "routing-keys": []any{original.RoutingKey},
	}}
	p.Headers["x-first-death-reason"] = "rejected"
	p.Headers["x-first-death-queue"] = queue
	p.Headers["x-first-death-exchange"] = original.Exchange
}

// Redeliveries is how often d was delivered before and left unsettled. Only a quorum queue
// gives an exact count; a classic one says no more than "at least once".
func Redeliveries(d *amqp091.Delivery) (count int, exact bool) {
	if !d.Redelivered {
		return 0, true
	}
	if n, ok := d.Headers["x-delivery-count"].(int64); ok && n > 0 {
		return int(min(n, 1<<20)), true
	}
	return 1, false
}
