package order

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/setting"
)

// Key says which messages of a queue must keep their order. It is read before any middleware
// runs. A message whose key is empty is unordered. Its zero value is unset.
type Key struct {
	kind   string
	header string
	fn     func(*message.Message) string
}

const (
	none            = "none"
	byCorrelationID = "correlation-id"
	byRoutingKey    = "routing-key"
	byHeader        = "header"
	byFunc          = "func"
)

var (
	// None turns off the order that a policy would otherwise inherit.
	None = Key{kind: none}
	// ByCorrelationID keeps the messages of each flow in order.
	ByCorrelationID = Key{kind: byCorrelationID}
	// ByRoutingKey goes by the routing key that a message was first published with.
	ByRoutingKey = Key{kind: byRoutingKey}
)

// ByHeader goes by the metadata value of that name.
func ByHeader(name string) Key { return Key{kind: byHeader, header: name} }

// ByFunc goes by what key returns. It is called for one message at a time, so it should be
// quick, and it must not change the message. A panic is a failure of that message.
func ByFunc(key func(*message.Message) string) Key { return Key{kind: byFunc, fn: key} }

func (k Key) of(d *scheduler.Delivery, msg *message.Message) string {
	switch k.kind {
	case byCorrelationID:
		return cmp.Or(middleware.MessageCorrelationID(msg), d.Properties().CorrelationID)
	case byRoutingKey:
		return d.Properties().RoutingKey
	case byHeader:
		return msg.Metadata.Get(k.header)
	}
	return k.fn(msg)
}

// String returns the text form.
func (k Key) String() string {
	if k.kind == byHeader {
		return k.kind + ":" + k.header
	}
	return k.kind
}

// MarshalText implements [encoding.TextMarshaler].
func (k Key) MarshalText() ([]byte, error) {
	if k.kind == byFunc {
		return nil, errors.New("order key ByFunc has no text form")
	}
	return []byte(k.String()), nil
}

// UnmarshalText reads header:NAME, correlation-id, routing-key or none. Spaces around the parts
// don't matter, nor does the letter case of the first. Blank text is unset.
func (k *Key) UnmarshalText(text []byte) error {
	kind, header, hasHeader := setting.CutKind(string(text))
	switch {
	case !hasHeader && setting.IsOff(kind):
		*k = None
	case !hasHeader && (kind == "" || kind == byCorrelationID || kind == byRoutingKey), kind == byHeader && header != "":
		*k = Key{kind: kind, header: header}
	default:
		return fmt.Errorf("order key %.80q is unknown; use header:NAME, correlation-id, routing-key or none", text)
	}
	return nil
}
