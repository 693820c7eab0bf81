package order

import (
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/messagekey"
)

// Key says which messages of a queue must keep their order. It is read before any middleware runs.
// A message whose key is empty is unordered. Its text forms are header:NAME, correlation-id,
// routing-key and none, and its zero value is unset.
type Key = messagekey.Key

var (
	// None turns off the order that a policy would otherwise inherit.
	None = messagekey.None
	// ByCorrelationID keeps the messages of each flow in order.
	ByCorrelationID = messagekey.ByCorrelationID
	// ByRoutingKey goes by the routing key that a message was first published with.
	ByRoutingKey = messagekey.ByRoutingKey
)

// ByHeader goes by the metadata value of that name.
func ByHeader(name string) Key { return messagekey.ByHeader(name) }

// ByFunc goes by what key returns. It is called for one message at a time, so it should be
// quick, and it must not change the message. A panic is a failure of that message.
func ByFunc(key func(*message.Message) string) Key { return messagekey.ByFunc(key) }
