package poison

import (
	"context"
	"fmt"
	"strings"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// Action is what becomes of a message that is given up. Its zero value is unset.
type Action struct {
	verb   string
	target string
	store  Store
}

const (
	park      = "park"
	discard   = "discard"
	reject    = "reject"
	requeue   = "requeue"
	republish = "republish"
	parkIn    = "park-in"
)

var (
	// Park keeps the message in its queue's dead-letter queue.
	Park = Action{verb: park}
	// Discard drops the message. The hook hears of it, and no error is logged.
	Discard = Action{verb: discard}
	// Reject sends the message to the dead-letter exchange in the work queue's arguments,
	// under the routing key that the broker would have used before any retry. If that
	// exchange has no queue for it, it is parked.
	Reject = Action{verb: reject}
	// Requeue starts the schedule again after a second, for as long as it takes.
	Requeue = Action{verb: requeue}
)

// RejectTo is [Reject] for a queue whose dead-letter exchange the pond's config does not
// show, as when a broker policy or a subscriber's own config sets it.
func RejectTo(exchange string) Action { return Action{verb: reject, target: exchange} }

// Republish sends the message to a topic on Config.Publisher, with Watermill's poison keys.
// A handler that reads that very topic parks instead.
func Republish(topic string) Action { return Action{verb: republish, target: topic} }

// ParkIn keeps the message in a store such as a database table. While the store fails,
// the message waits in the broker.
func ParkIn(store Store) Action { return Action{verb: parkIn, store: store} }

// Store keeps parked messages outside the broker.
type Store interface {
	// Park stores d's message as received, with record. After a crash it is called again
	// for the same message, with another time in the record.
	Park(ctx context.Context, d *delivery.Delivery, record delivery.Record) error
}

// String returns the text form.
func (a Action) String() string {
	if a.target != "" {
		return a.verb + ":" + a.target
	}
	return a.verb
}

// MarshalText implements [encoding.TextMarshaler].
func (a Action) MarshalText() ([]byte, error) {
	if a.verb == parkIn {
		return nil, fmt.Errorf("poison action ParkIn(%T) has no text form", a.store)
	}
	return []byte(a.String()), nil
}

// UnmarshalText reads park, discard, requeue, reject, reject:EXCHANGE or republish:TOPIC.
// Spaces around the parts don't matter, nor does the letter case of the first. Blank text is unset.
func (a *Action) UnmarshalText(text []byte) error {
	verb, target, hasTarget := strings.Cut(string(text), ":")
	verb, target = strings.ToLower(strings.TrimSpace(verb)), strings.TrimSpace(target)
	switch verb {
	case "", park, discard, requeue:
		if hasTarget {
			return fmt.Errorf("poison action %.80q: only reject and republish take a name after a colon", text)
		}
	case reject, republish:
		if target == "" && (hasTarget || verb == republish) {
			return fmt.Errorf("poison action %.80q: a name is missing, as in %s:errors", text, verb)
		}
	default:
		return fmt.Errorf("poison action %.80q is unknown; use park, discard, requeue, reject, reject:EXCHANGE or republish:TOPIC", verb)
	}
	*a = Action{verb: verb, target: target}
	return nil
}
