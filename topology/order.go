package topology

import amqp091 "github.com/rabbitmq/amqp091-go"

// OrderCommands is where operators' commands wait for the instance that owns an ordered work
// queue. It holds no message of the user's.
func (s Scheme) OrderCommands(queue string) Queue {
	return Queue{Name: fill("{queue}.order", queue), Arguments: amqp091.Table{
		"x-queue-type":     "quorum",
		"x-delivery-limit": noDeliveryLimit,
	}}
}
