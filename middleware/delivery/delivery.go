package delivery

import "github.com/ThreeDotsLabs/watermill/message"

// Delivery is a message that is given up, as a store of dead letters is handed it.
type Delivery struct {
	Subscription Subscription
	// Received returns a fresh copy of the message as it arrived.
	Received func() *message.Message
}

// Subscription is where a delivery came from.
type Subscription struct {
	Topic, Queue string
}
