package deadletter

import (
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Message is one dead letter. All its text comes from outside: escape it before you show it.
type Message struct {
	// ID is a digest of the message and its failure. Reading, export and import keep it.
	ID string
	// UUID is Watermill's ID of the message, or else its AMQP message ID. It may be empty.
	UUID string
	// Queue is the work queue that failed it, or whose handler returned it. It is empty for a
	// delayed publish, for a stray, and where the headers leave it in doubt.
	Queue string
	// Output marks a message that a handler returned and no queue took. The handler succeeded.
	// Topic, Exchange and RoutingKey are where it was going.
	Output bool
	// Reason, Handler and Topic say why and where it was given up.
	Reason, Handler, Topic string
	// Retries is how many retries it was given.
	Retries int
	// These times are zero where they are unknown.
	FirstFailed, LastFailed, Parked time.Time
	// History holds its last failures, oldest first.
	History []delivery.Failure
	// Exchange and RoutingKey are the route that it was first published on.
	Exchange, RoutingKey string
	// OrderKey is its key, if it was given a place in an ordered queue. See [BlockedKey.Key].
	OrderKey string
	// Publishing is its body, properties and typed headers, without those that parking added.
	amqp091.Publishing

	stored    amqp091.Delivery
	ticket    string // its place in its key's order
	schedule  string // by which it can be cancelled
	delayed   bool   // a delayed publish that lost its way
	routeOnly bool   // only its route says which queue failed it
}

// original is the message as its handler first got it.
func (m *Message) original() amqp091.Delivery {
	return archive.Delivery(m.Exchange, m.RoutingKey, m.Publishing)
}

// resting returns a copy for a dead-letter queue that decodes to m again.
func (m *Message) resting(budget wire.Budget) (amqp091.Publishing, error) {
	p := wire.Detach(wire.Publishing(m.stored), m.Exchange, m.RoutingKey)
	if deaths, ok := m.stored.Headers["x-death"]; ok {
		p.Headers["x-death"] = deaths
	}
	err := wire.Check(p, budget)
	if err != nil && !m.Output { // parked with no room to spare; an output is nothing without its route
		delete(p.Headers, wire.HeaderExchange)
		delete(p.Headers, wire.HeaderRoutingKey)
		err = wire.Check(p, budget)
	}
	return p, err
}
