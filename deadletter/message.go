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

// Message is one dead letter. All its text comes from outside: escape it before you show it.
type Message struct {
	// ID is a digest of the message and its failure. Looking, export and import keep it.
	ID string
	// UUID is Watermill's ID of the message, or else its AMQP message ID. It may be empty.
	UUID string
	// Queue is the work queue that failed it, where a replay sends it. It is empty for a
	// delayed publish, which goes to Exchange and RoutingKey, and for a stray.
	Queue string
	// Reason, Handler and Topic say why and where it was given up.
	Reason, Handler, Topic string
	// Retries is how many retries it was given.
	Retries int
	// These times are zero where they are unknown.
	FirstFailed, LastFailed, Parked time.Time
	// History holds its last failures, oldest first.
	History []delivery.Failure
	// Exchange and RoutingKey are the route that it was first published on.
	Exchange, RoutingKey string
	// Publishing is its body, properties and typed headers, without those that parking added.
	amqp091.Publishing

	stored  amqp091.Delivery
	delayed bool // a delayed publish that lost its way
}

// Decode reads a message as Millpond, the broker or Watermill's PoisonQueue parked it.
func Decode(d amqp091.Delivery) Message {
	d.Acknowledger = nil
	header := wire.Lookup(d.Headers)
	record := delivery.ReadRecord(header)
	original := wire.Original(d, record.Queue)
	m := Message{
		UUID:  cmp.Or(header(amqp.DefaultMessageUUIDHeaderKey), d.MessageId),
		Queue: record.Queue, Reason: record.Reason, Handler: record.Handler, Topic: record.Topic,
		Retries: record.Retries, History: record.History,
		FirstFailed: record.FirstFailed, LastFailed: record.LastFailed, Parked: record.Parked,
		Exchange: original.Exchange, RoutingKey: original.RoutingKey,
		Publishing: wire.Publishing(original), stored: d,
	}
	if record.Parked.IsZero() {
		m.readForeign()
	}
	m.Reason = cmp.Or(m.Reason, "no reason was recorded")
	m.ID = shortKey(archive.Fingerprint(m.Publishing, m.Reason, m.Handler, m.Parked.UTC().Format(time.RFC3339Nano)))
	return m
}

func (m *Message) readForeign() {
	headers := m.stored.Headers
	header := wire.Lookup(headers)
	_, routeKnown := headers[wire.HeaderRoutingKey]
	m.Headers = maps.Clone(m.Headers)
	maps.DeleteFunc(m.Headers, func(key string, _ any) bool { return wire.IsBrokers(key) })

	if _, stock := headers[middleware.ReasonForPoisonedKey]; stock {
		m.Reason, m.Handler = header(middleware.ReasonForPoisonedKey), header(middleware.PoisonedHandlerKey)
		m.Topic = header(middleware.PoisonedTopicKey)
		m.Queue = m.Topic // all that it records; the queue presets name queues so
		m.Exchange, m.RoutingKey = "", m.Topic
		for _, key := range []string{middleware.ReasonForPoisonedKey, middleware.PoisonedTopicKey, middleware.PoisonedHandlerKey, middleware.PoisonedSubscriberKey} {
			delete(m.Headers, key)
		}
		return
	}

	deaths, _ := headers["x-death"].([]any)
	if len(deaths) == 0 {
		return
	}
	last, _ := deaths[0].(amqp091.Table)
	death := wire.Lookup(last)
	m.Parked, _ = last["time"].(time.Time)
	if routeKnown && death("reason") == "expired" && strings.Contains(death("queue"), ".delay.") {
		m.Reason, m.delayed = "a delayed message was due, but its exit queue was gone", m.Queue == ""
		return
	}
	m.Queue, m.Reason = death("queue"), "dead-lettered by the broker: "+death("reason")
	if keys, _ := last["routing-keys"].([]any); !routeKnown && len(keys) > 0 {
		m.Exchange, m.RoutingKey = death("exchange"), wire.Text(keys[0])
	}
}

// shortKey is hexadecimal, so that it never looks like a flag.
func shortKey(text string) string {
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return hex.EncodeToString(hash.Sum(nil))
}

// original is the message as its handler first got it.
func (m *Message) original() amqp091.Delivery {
	return archive.Delivery(m.Exchange, m.RoutingKey, m.Publishing)
}

// resting returns a copy for a dead-letter queue that decodes to m again.
func (m *Message) resting(budget wire.Budget) (amqp091.Publishing, error) {
	p := wire.Detach(wire.Publishing(m.stored), m.Exchange, m.RoutingKey)
	if deaths, ok := m.stored.Headers["x-death"]; ok {
		p.Headers["x-death"] = deaths
	}
	err := wire.Check(p, budget)
	if err != nil { // parked with no room to spare
		delete(p.Headers, wire.HeaderExchange)
		delete(p.Headers, wire.HeaderRoutingKey)
		err = wire.Check(p, budget)
	}
	return p, err
}
