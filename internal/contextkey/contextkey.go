// Package contextkey lets package delivery reach the scheduler, which imports it.
package contextkey

import "github.com/ThreeDotsLabs/watermill/message"

// Delivery is the key of the delivery that a context descends from.
type Delivery struct{}

// Topics is the key of a *[TopicsValue].
type Topics struct{}

// TopicsValue is what delivery.Topics gives the middlewares of one handler for one message.
type TopicsValue struct {
	Handler   string
	Publisher message.Publisher
	Received  *message.Message
}
