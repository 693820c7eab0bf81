// Package topology describes Millpond's queues and exchanges as plain data, and declares,
// verifies and exports them. Names and arguments are a stored format; see docs/formats.md.
package topology

import (
	"slices"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Plan is a set of durable exchanges and queues with their bindings.
type Plan struct {
	Exchanges []Exchange
	Queues    []Queue
}

// Queue is one durable queue.
type Queue struct {
	Name      string
	Arguments amqp091.Table
	Bindings  []Binding
}

// Exchange is one durable exchange.
type Exchange struct {
	Name, Kind string
	Arguments  amqp091.Table
	Bindings   []Binding
}

// Binding feeds a queue or an exchange from Source, with no routing key.
type Binding struct {
	Source    string
	Arguments amqp091.Table
}

// Join returns the plans as one, with each name once.
func Join(plans ...Plan) Plan {
	var joined Plan
	for _, plan := range plans {
		for _, exchange := range plan.Exchanges {
			if !slices.ContainsFunc(joined.Exchanges, func(e Exchange) bool { return e.Name == exchange.Name }) {
				joined.Exchanges = append(joined.Exchanges, exchange)
			}
		}
		for _, queue := range plan.Queues {
			if !slices.ContainsFunc(joined.Queues, func(q Queue) bool { return q.Name == queue.Name }) {
				joined.Queues = append(joined.Queues, queue)
			}
		}
	}
	return joined
}

// Destination is where a delayed message goes when it is due. With no Exchange,
// RoutingKey is a queue's name.
type Destination struct {
	Exchange, RoutingKey string
	// AllowUnroutable drops the message if no queue takes it when it is due. Otherwise it is held.
	AllowUnroutable bool
}
