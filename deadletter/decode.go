package deadletter

import (
	"cmp"
	"encoding/hex"
	"hash/fnv"
	"maps"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const noReason = "no reason was recorded"

// Decode reads a message as Millpond, the broker, Watermill's PoisonQueue or another framework parked it.
// A [Store] can use it to index what it keeps. It never fails: what a message does not say is left unset.
func Decode(d amqp091.Delivery) Message {
	d.Acknowledger = nil
	header := wire.Lookup(d.Headers)
	record := delivery.ReadRecord(header)
	original := wire.Original(d, record.Queue)
	m := Message{
		UUID: cmp.Or(header(amqp.DefaultMessageUUIDHeaderKey), d.MessageId), Queue: record.Queue,
		Reason: record.Reason, Handler: record.Handler, Topic: record.Topic, Retries: record.Retries, History: record.History,
		FirstFailed: record.FirstFailed, LastFailed: record.LastFailed, Parked: record.Parked,
		OrderKey: record.OrderKey, ticket: record.Ticket, schedule: record.Schedule, stored: d,
		Exchange: original.Exchange, RoutingKey: original.RoutingKey, Publishing: wire.Publishing(original),
	}
	var failed amqp091.Table
	if record.Parked.IsZero() {
		failed = m.readForeign(d.Headers)
	}
	m.Reason = cmp.Or(m.Reason, noReason)
	fields := []string{m.Reason, m.Handler, m.Parked.UTC().Format(time.RFC3339Nano)}
	if m.Output = header(wire.HeaderOutput) == "true"; m.Output {
		// Never the route by which it reached the DLQ.
		m.Exchange, m.RoutingKey = header(wire.HeaderExchange), header(wire.HeaderRoutingKey)
		fields = append(fields, m.Exchange, m.RoutingKey)
	}
	m.ID = shortKey(archive.Fingerprint(m.Publishing, fields...))
	// Tables hold IDs that were made of the fields above, so what follows must not come earlier.
	if failed != nil {
		m.Reason = deathReason(failed)
	}
	if _, stock := d.Headers[middleware.ReasonForPoisonedKey]; record.Parked.IsZero() && !stock && !m.delayed {
		m.readFault(d)
	}
	return m
}

func deathReason(death amqp091.Table) string {
	return "dead-lettered by the broker: " + wire.Text(death["reason"])
}

// readForeign returns the message's [failingDeath] in x-death, if that is what it went by.
func (m *Message) readForeign(headers amqp091.Table) (failed amqp091.Table) {
	header := wire.Lookup(headers)
	_, routeKnown := headers[wire.HeaderRoutingKey]
	m.Headers = maps.Clone(m.Headers)
	maps.DeleteFunc(m.Headers, func(key string, _ any) bool { return wire.IsBrokers(key) })

	if _, stock := headers[middleware.ReasonForPoisonedKey]; stock {
		m.Reason, m.Handler = header(middleware.ReasonForPoisonedKey), header(middleware.PoisonedHandlerKey)
		m.Topic = header(middleware.PoisonedTopicKey)
		m.Queue = m.Topic // all that it records; the queue presets name queues so
		m.Exchange, m.RoutingKey = "", m.Topic
		wire.DeletePoisonKeys(m.Headers)
		return nil
	}

	last, at := lastDeath(headers)
	if last == nil {
		return nil
	}
	death := wire.Lookup(last)
	m.Parked = at
	if routeKnown && death("reason") == "expired" && strings.Contains(death("queue"), ".delay.") {
		m.Reason, m.delayed = "a delayed message was due, but its exit queue was gone", m.Queue == ""
		if strings.Contains(death("queue"), ".delay.to-") {
			m.Reason = "a delayed message was due, but no queue took it"
		}
		return nil
	}
	m.Reason = deathReason(last)
	arrival := last
	if failed = failingDeath(headers); failed != nil {
		m.Queue, arrival = wire.Text(failed["queue"]), failed
	}
	if keys, _ := arrival["routing-keys"].([]any); !routeKnown && len(keys) > 0 {
		m.Exchange, m.RoutingKey = wire.Text(arrival["exchange"]), wire.Text(keys[0])
	}
	return failed
}

// shortKey is hexadecimal, so that it never looks like a flag.
func shortKey(text string) string {
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return hex.EncodeToString(hash.Sum(nil))
}
