// Package messagekey is the key by which messages are ordered or limited.
package messagekey

import (
	"cmp"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/setting"
)

// Key says what is read from a message. Its zero value is unset.
type Key struct{ spec Spec }

const (
	none            = "none"
	byCorrelationID = "correlation-id"
	byRoutingKey    = "routing-key"
)

// The keys that take no argument.
var (
	None            = Key{Spec{Kind: none}}
	ByCorrelationID = Key{Spec{Kind: byCorrelationID}}
	ByRoutingKey    = Key{Spec{Kind: byRoutingKey}}
)

// ByHeader goes by the metadata value of that name.
func ByHeader(name string) Key { return Key{Spec{Kind: KindHeader, Header: name}} }

// ByFunc goes by what key returns.
func ByFunc(key func(*message.Message) string) Key { return Key{Spec{Kind: KindFunc, Func: key}} }

// Or returns k, or parent if k is unset.
func Or(k, parent Key) Key {
	if k.spec.Kind == "" {
		return parent
	}
	return k
}

// Func returns what reads k, which is nil if k is unset or [None]. An error names k as field.
func Func(k Key, field string) (func(*scheduler.Delivery, *message.Message) string, error) {
	if err := k.spec.Check(field); err != nil || k.spec.Kind == "" || k.spec.Kind == none {
		return nil, err
	}
	return k.of, nil
}

func (k Key) of(d *scheduler.Delivery, msg *message.Message) string {
	switch k.spec.Kind {
	case byCorrelationID:
		return cmp.Or(middleware.MessageCorrelationID(msg), d.Properties().CorrelationID)
	case byRoutingKey:
		return d.Properties().RoutingKey
	case KindHeader:
		return msg.Metadata.Get(k.spec.Header)
	}
	return k.spec.Func(msg)
}

// String returns the text form.
func (k Key) String() string { return k.spec.String() }

// MarshalText implements [encoding.TextMarshaler].
func (k Key) MarshalText() ([]byte, error) { return k.spec.Text("a key") }

// UnmarshalText reads header:NAME, correlation-id, routing-key or none. Spaces around the parts
// don't matter, nor does the letter case of the first. Blank text is unset.
func (k *Key) UnmarshalText(text []byte) error {
	spec, ok := ParseSpec(string(text), byCorrelationID, byRoutingKey)
	switch {
	case setting.IsOff(string(text)):
		*k = None
	case ok:
		k.spec = spec
	default:
		return fmt.Errorf("key %.80q is unknown; use header:NAME, correlation-id, routing-key or none", text)
	}
	return nil
}
