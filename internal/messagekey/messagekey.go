// Package messagekey is the key by which messages are ordered or limited.
package messagekey

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/setting"
)

// Key says what is read from a message. Its zero value is unset.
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

// The keys that take no argument.
var (
	None            = Key{kind: none}
	ByCorrelationID = Key{kind: byCorrelationID}
	ByRoutingKey    = Key{kind: byRoutingKey}
)

// ByHeader goes by the metadata value of that name.
func ByHeader(name string) Key { return Key{kind: byHeader, header: name} }

// ByFunc goes by what key returns.
func ByFunc(key func(*message.Message) string) Key { return Key{kind: byFunc, fn: key} }

// Or returns k, or parent if k is unset.
func Or(k, parent Key) Key {
	if k.kind == "" {
		return parent
	}
	return k
}

// Func returns what reads k, which is nil if k is unset or [None]. An error names k as field.
func Func(k Key, field string) (func(*scheduler.Delivery, *message.Message) string, error) {
	switch {
	case k.kind == "" || k.kind == none:
		return nil, nil
	case k.kind == byHeader && strings.TrimSpace(k.header) == "":
		return nil, fmt.Errorf("%s is ByHeader(%q); name a header", field, k.header)
	case k.kind == byFunc && k.fn == nil:
		return nil, fmt.Errorf("%s is ByFunc(nil); give it a function", field)
	}
	return k.of, nil
}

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
		return nil, errors.New("a key ByFunc has no text form")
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
		return fmt.Errorf("key %.80q is unknown; use header:NAME, correlation-id, routing-key or none", text)
	}
	return nil
}
