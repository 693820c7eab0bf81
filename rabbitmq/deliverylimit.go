package rabbitmq

import (
	"strconv"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/wire"
)

const (
	// AMQP cannot show a delivery limit that a policy sets, and few are lower than 3. This has a copy made at 3 returns.
	assumedDeliveryLimit = 4
	// From RabbitMQ 4.0, where neither an argument nor a policy gives one.
	defaultDeliveryLimit = 20
)

// returnsToCopy is how many returns make a message need a copy, whose count starts again,
// before its quorum queue drops it.
func (q *workQueue) returnsToCopy() int { return max(1, int(int64(q.deliveryLimit())*3/4)) }

// deliveryLimit is looked up each time, since a policy may have come or gone.
func (q *workQueue) deliveryLimit() int {
	limit, err := strconv.Atoi(wire.Text(q.config.Arguments["x-delivery-limit"]))
	hasArgument := err == nil
	if !hasArgument || limit < 0 || limit > brokerpolicy.NoLimit {
		limit = brokerpolicy.NoLimit
	}
	policies := q.client.policies.latest()
	if policies == nil {
		if hasArgument {
			return limit
		}
		return assumedDeliveryLimit
	}
	imposed, hasPolicy := policies.DeliveryLimit(q.name)
	if major, _ := q.client.control.Version(); !hasArgument && !hasPolicy && major != 3 {
		limit = defaultDeliveryLimit
	}
	return min(limit, imposed)
}
