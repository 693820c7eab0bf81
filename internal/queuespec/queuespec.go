// Package queuespec makes the names and arguments that Millpond's queues have in common.
package queuespec

import (
	"cmp"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/digest"
)

const (
	// MaxName is the broker's limit, in bytes, on the name of a queue or exchange and on a routing key.
	MaxName = 255
	// MaxPattern leaves room in a name for a work queue's.
	MaxPattern = 100
	// NoDeliveryLimit is the only limit that is out of reach on every version: -1 drops at once on 3.x.
	NoDeliveryLimit = int64(math.MaxInt32)

	digestLength = 12
)

// Patterns is topology.Scheme, which describes it.
type Patterns struct{ TierName, DLQName, SuspectsName, Prefix string }

// WithDefaults fills in the empty patterns.
func (s Patterns) WithDefaults() Patterns {
	return Patterns{
		TierName:     cmp.Or(s.TierName, "{queue}.retry.{delay}"),
		DLQName:      cmp.Or(s.DLQName, "{queue}.dlq"),
		SuspectsName: cmp.Or(s.SuspectsName, "{queue}.suspects"),
		Prefix:       cmp.Or(s.Prefix, "millpond"),
	}
}

// CheckName says why name cannot be that of a queue or exchange, in words that follow "… is ".
func CheckName(name string) error {
	switch {
	case strings.TrimSpace(name) == "":
		return fmt.Errorf("blank (%q)", name)
	case len(name) > MaxName:
		return fmt.Errorf("%d bytes long (%.30q…); the broker's limit is %d", len(name), name, MaxName)
	case !utf8.ValidString(name) || strings.ContainsAny(name, "\r\n"):
		return fmt.Errorf("%q; use UTF-8 with no line breaks", name)
	}
	return nil
}

// Fill puts a work queue's name in a pattern, cut short if need be.
func Fill(pattern, queue string) string {
	if room := MaxName - len(pattern) + len("{queue}"); len(queue) > room {
		queue = strings.ToValidUTF8(queue[:room-digestLength-1], "") + "~" + NameDigest(queue)
	}
	return strings.Replace(pattern, "{queue}", queue, 1)
}

// NameDigest ends a name that was cut short.
func NameDigest(queue string) string { return digest.Of(nil, queue)[:digestLength] }

// PrioritySuffix keeps priorities in separate delay queues. Mixed in one, the high
// ones expire first and starve the rest.
func PrioritySuffix(priority uint8) string {
	if priority == 0 {
		return ""
	}
	return ".p" + strconv.Itoa(int(priority))
}

// ReturnAfter is the arguments of a queue that sends its messages to another after a delay.
func ReturnAfter(delay time.Duration, queue string) amqp091.Table {
	arguments := ForwardAfter(delay, "")
	arguments["x-dead-letter-routing-key"] = queue
	return arguments
}

// ForwardAfter is the arguments of a queue that sends its messages to an exchange after a delay.
func ForwardAfter(delay time.Duration, exchange string) amqp091.Table {
	return amqp091.Table{
		"x-queue-type":           "quorum",
		"x-message-ttl":          delay.Milliseconds(),
		"x-dead-letter-exchange": exchange,
		"x-dead-letter-strategy": "at-least-once",
		"x-overflow":             "reject-publish", // without it the strategy is silently at-most-once
	}
}
