package layout

import (
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/topology"
)

// An ordered work queue has up to BacklogQueues queues that hold all but the first few messages of
// its blocked keys. They are tiers, so whatever counts, guards or wakes a tier does the same for them.
const (
	BacklogQueues = 16
	BacklogTTL    = time.Hour
)

// BacklogDelay is the delay of the tier that is backlog queue n, counted from 1.
func BacklogDelay(n int) time.Duration { return BacklogTTL + time.Duration(n)*time.Millisecond }

// IsBacklog reports whether the tier with this delay is a backlog queue.
func IsBacklog(delay time.Duration) bool {
	return delay > BacklogTTL && delay <= BacklogDelay(BacklogQueues)
}

// Order is the queues that only an ordered work queue has.
func (s Scheme) Order(queue string) topology.Plan {
	plan := topology.Plan{Queues: []topology.Queue{s.OrderCommands(queue)}}
	for n := 1; n <= BacklogQueues; n++ {
		plan.Queues = append(plan.Queues, s.Tier(queue, BacklogDelay(n), 0))
	}
	return plan
}

// OrderCommands is where operators' commands wait for the instance that owns an ordered work
// queue. It holds no message of the user's.
func (s Scheme) OrderCommands(queue string) topology.Queue {
	return topology.Queue{Name: queuespec.Fill("{queue}.order", queue), Arguments: amqp091.Table{
		"x-queue-type":     "quorum",
		"x-delivery-limit": queuespec.NoDeliveryLimit,
	}}
}
