// Package display lays out a dead letter for the CLI and the console. It escapes nothing.
package display

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

// Field is one property or header. Only a header has a Type.
type Field struct{ Name, Value, Type string }

// Properties lists those that are set. stamp writes a time.
func Properties(m deadletter.Message, stamp func(time.Time) string) (fields []Field) {
	var output, priority, timestamp string
	if m.Output {
		output = "its handler succeeded; a replay sends it to " + DestinationOf(m)
	}
	if m.Priority > 0 {
		priority = strconv.Itoa(int(m.Priority))
	}
	if !m.Timestamp.IsZero() {
		timestamp = stamp(m.Timestamp)
	}
	for _, p := range [][2]string{
		{"ID", m.ID}, {"UUID", m.UUID}, {"Output", output}, {"Edit of", m.EditOf()}, {"Queue", m.Queue}, {"Handler", m.Handler}, {"Topic", m.Topic},
		{"Exchange", cmp.Or(m.Exchange, "(default)")}, {"Routing key", m.RoutingKey},
		{"Content type", m.ContentType}, {"Content encoding", m.ContentEncoding}, {"Type", m.Type},
		{"Message ID", m.MessageId}, {"Correlation ID", m.CorrelationId}, {"Reply to", m.ReplyTo},
		{"App ID", m.AppId}, {"User ID", m.UserId}, {"Expiration", m.Expiration}, {"Priority", priority}, {"Timestamp", timestamp},
	} {
		if p[1] != "" {
			fields = append(fields, Field{Name: p[0], Value: p[1]})
		}
	}
	return fields
}

// Destination names an exchange and key, or a queue.
func Destination(to topology.Destination) string {
	switch {
	case to == topology.Destination{}:
		return "no known destination"
	case to.Exchange == "":
		return `queue "` + to.RoutingKey + `"`
	}
	return `exchange "` + to.Exchange + `" with key "` + to.RoutingKey + `"`
}

// DestinationOf names where a replay sends m.
func DestinationOf(m deadletter.Message) string {
	to, _ := m.Destination()
	return Destination(to)
}

var typeNames = strings.NewReplacer("[]uint8", "bytes", "[]interface {}", "array", "amqp091.Table", "table",
	"amqp091.Decimal", "decimal", "time.Time", "timestamp", "<nil>", "void")

// Headers lists them by name, each with its AMQP type.
func Headers(m deadletter.Message) (fields []Field) {
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		value := m.Headers[name]
		fields = append(fields, Field{name, wire.Text(value), typeNames.Replace(fmt.Sprintf("%T", value))})
	}
	return fields
}
