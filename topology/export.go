package topology

import (
	"encoding/json"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Definitions returns the plan, and any policies, as a RabbitMQ definitions file for a vhost that exists.
// `rabbitmqctl import_definitions` and the management API import it.
func (p Plan) Definitions(vhost string, policies ...BrokerPolicy) ([]byte, error) {
	type object = map[string]any
	exchanges, queues, bindings := []object{}, []object{}, []object{}
	bind := func(kind, destination string, from []Binding) {
		for _, b := range from {
			bindings = append(bindings, object{
				"vhost": vhost, "source": b.Source, "destination": destination, "destination_type": kind,
				"routing_key": "", "arguments": orEmpty(b.Arguments),
			})
		}
	}
	for _, e := range p.Exchanges {
		exchanges = append(exchanges, object{
			"vhost": vhost, "name": e.Name, "type": e.Kind, "durable": true, "auto_delete": false, "internal": false,
			"arguments": orEmpty(e.Arguments),
		})
		bind("exchange", e.Name, e.Bindings)
	}
	for _, q := range p.Queues {
		queues = append(queues, object{"vhost": vhost, "name": q.Name, "durable": true, "auto_delete": false, "arguments": orEmpty(q.Arguments)})
		bind("queue", q.Name, q.Bindings)
	}
	type placed struct {
		VHost string `json:"vhost"`
		BrokerPolicy
	}
	inVHost := []placed{}
	for _, policy := range policies {
		inVHost = append(inVHost, placed{vhost, policy})
	}
	return json.MarshalIndent(object{"policies": inVHost, "exchanges": exchanges, "queues": queues, "bindings": bindings}, "", "  ")
}

func orEmpty(arguments amqp091.Table) amqp091.Table {
	if arguments == nil {
		return amqp091.Table{}
	}
	return arguments
}
