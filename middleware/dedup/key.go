package dedup

import (
	"cmp"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/messagekey"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Key says which messages of one queue are the same. A message that lacks what
// the key is made of is never deduplicated. Its zero value is unset.
type Key struct{ spec messagekey.Spec }

// typeKey is the metadata key under which Watermill's cqrs names a message's type.
const typeKey = "name"

// The kinds go into the digest, so they are a stored format.
const (
	byIDAndContent  = "id-and-content"
	byContent       = "content"
	byCorrelationID = "correlation-id"
	byMessageID     = "message-id"
)

var (
	// ByIDAndContent matches only on evidence: the same UUID, correlation ID, payload, type,
	// route and headers of your own. A correlation ID serves where there is no UUID, and the
	// origin stamp stands in for the UUID of an output that a handler returned.
	ByIDAndContent = Key{messagekey.Spec{Kind: byIDAndContent}}
	// ByContent matches on correlation ID, payload, type, routing key and origin stamp
	// together, so a resend matches even under a new UUID, and so does an equal message that
	// is meant. With no correlation ID it matches on the UUID and origin stamp.
	ByContent = Key{messagekey.Spec{Kind: byContent}}
	// ByCorrelationID matches on the correlation ID alone. Watermill gives every message of
	// a flow the same one, so use it only where a queue gets one message from each flow.
	ByCorrelationID = Key{messagekey.Spec{Kind: byCorrelationID}}
	// ByMessageID matches on the message's UUID alone.
	ByMessageID = Key{messagekey.Spec{Kind: byMessageID}}
)

// ByHeader matches on the metadata value of that name.
func ByHeader(name string) Key {
	return Key{messagekey.Spec{Kind: messagekey.KindHeader, Header: name}}
}

// ByFunc matches on what key returns. An empty result means "do not deduplicate",
// and a panic is a failure of that message. It may be called twice for one delivery.
func ByFunc(key func(*message.Message) string) Key {
	return Key{messagekey.Spec{Kind: messagekey.KindFunc, Func: key}}
}

// of returns the stored key of msg, which is empty if it has none.
func (k Key) of(d *scheduler.Delivery, msg *message.Message) (key string, err error) {
	if k.spec.Kind == byIDAndContent {
		return d.Identity(msg), nil
	}
	queue, p := d.Subscription.Scope(), d.Properties()
	// An operator's correction is new work whatever its key says. The default key has the mark as content.
	mark, _ := p.Headers[header.Edited].(string)
	if mark = cmp.Or(mark, msg.Metadata[header.Edited]); mark != "" {
		queue += "\x00" + mark
	}
	correlationID := cmp.Or(middleware.MessageCorrelationID(msg), p.CorrelationID)
	var id string
	switch k.spec.Kind {
	case byContent:
		origin := msg.Metadata.Get(delivery.CauseKey)
		if correlationID != "" {
			return digest.Of(msg.Payload, queue, k.spec.Kind, correlationID, origin, msg.Metadata.Get(typeKey), p.Type, p.RoutingKey), nil
		}
		if msg.UUID != "" {
			return digest.Of(nil, queue, k.spec.Kind, msg.UUID, origin), nil
		}
	case byCorrelationID:
		id = correlationID
	case byMessageID:
		id = msg.UUID
	case messagekey.KindHeader:
		id = msg.Metadata.Get(k.spec.Header)
	case messagekey.KindFunc:
		_, err = scheduler.Call(func(msg *message.Message) ([]*message.Message, error) {
			id = k.spec.Func(msg)
			return nil, nil
		}, msg)
	}
	if id == "" {
		return "", err
	}
	return digest.Of(nil, queue, k.String(), id), err
}

// String returns the text form.
func (k Key) String() string { return k.spec.String() }

// MarshalText implements [encoding.TextMarshaler].
func (k Key) MarshalText() ([]byte, error) { return k.spec.Text("dedup key") }

// UnmarshalText reads id-and-content, content, correlation-id, message-id or header:NAME. Spaces around
// the parts don't matter, nor does the letter case of the first. Blank text is unset.
func (k *Key) UnmarshalText(text []byte) error {
	spec, ok := messagekey.ParseSpec(string(text), byIDAndContent, byContent, byCorrelationID, byMessageID)
	if !ok {
		return fmt.Errorf("dedup key %.80q is unknown; use id-and-content, content, correlation-id, message-id or header:NAME", text)
	}
	k.spec = spec
	return nil
}
