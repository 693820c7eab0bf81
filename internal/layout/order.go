package layout

import (
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/topology"
)

// OrderCommands is where operators' commands wait for the instance that owns an ordered work
// queue. It holds no message of the user's.
func (s Scheme) OrderCommands(queue string) topology.Queue {
	return topology.Queue{Name: queuespec.Fill("{queue}.order", queue), Arguments: amqp091.Table{
		"x-queue-type":     "quorum",
		"x-delivery-limit": queuespec.NoDeliveryLimit,
	}}
}
