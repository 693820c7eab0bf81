// Package letter reads a message as Millpond, the broker or Watermill's PoisonQueue parked it.
package letter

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

// Letter is what a parked message says of itself. deadletter.Message describes the fields.
type Letter struct {
	ID, UUID string
	delivery.Record
	Exchange, RoutingKey string
	Publishing           amqp091.Publishing
	// Delayed marks a delayed publish that lost its way.
	Delayed bool
}

// Read never fails: what a message does not say is left unset.
func Read(d amqp091.Delivery) Letter {
	header := wire.Lookup(d.Headers)
	record := delivery.ReadRecord(header)
	original := wire.Original(d, record.Queue)
	l := Letter{
		UUID: cmp.Or(header(amqp.DefaultMessageUUIDHeaderKey), d.MessageId), Record: record,
		Exchange: original.Exchange, RoutingKey: original.RoutingKey, Publishing: wire.Publishing(original),
	}
	if record.Parked.IsZero() {
		l.readForeign(d.Headers)
	}
	l.Reason = cmp.Or(l.Reason, "no reason was recorded")
	l.ID = shortKey(archive.Fingerprint(l.Publishing, l.Reason, l.Handler, l.Parked.UTC().Format(time.RFC3339Nano)))
	return l
}

func (l *Letter) readForeign(headers amqp091.Table) {
	header := wire.Lookup(headers)
	_, routeKnown := headers[wire.HeaderRoutingKey]
	l.Publishing.Headers = maps.Clone(l.Publishing.Headers)
	maps.DeleteFunc(l.Publishing.Headers, func(key string, _ any) bool { return wire.IsBrokers(key) })

	if _, stock := headers[middleware.ReasonForPoisonedKey]; stock {
		l.Reason, l.Handler = header(middleware.ReasonForPoisonedKey), header(middleware.PoisonedHandlerKey)
		l.Topic = header(middleware.PoisonedTopicKey)
		l.Queue = l.Topic // all that it records; the queue presets name queues so
		l.Exchange, l.RoutingKey = "", l.Topic
		wire.DeletePoisonKeys(l.Publishing.Headers)
		return
	}

	last, at := LastDeath(headers)
	if last == nil {
		return
	}
	death := wire.Lookup(last)
	l.Parked = at
	if routeKnown && death("reason") == "expired" && strings.Contains(death("queue"), ".delay.") {
		l.Reason, l.Delayed = "a delayed message was due, but its exit queue was gone", l.Queue == ""
		return
	}
	l.Queue, l.Reason = death("queue"), "dead-lettered by the broker: "+death("reason")
	if keys, _ := last["routing-keys"].([]any); !routeKnown && len(keys) > 0 {
		l.Exchange, l.RoutingKey = death("exchange"), wire.Text(keys[0])
	}
}

// LastDeath returns the broker's latest entry in x-death, or nil, and its time in whole seconds.
func LastDeath(headers amqp091.Table) (death amqp091.Table, at time.Time) {
	if deaths, _ := headers["x-death"].([]any); len(deaths) > 0 {
		death, _ = deaths[0].(amqp091.Table)
		at, _ = death["time"].(time.Time)
	}
	return death, at
}

// shortKey is hexadecimal, so that it never looks like a flag.
func shortKey(text string) string {
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return hex.EncodeToString(hash.Sum(nil))
}
