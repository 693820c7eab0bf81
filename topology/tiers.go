package topology

import (
	"slices"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/span"
)

const (
	// Suspects go back to their queue after this long if no subscriber tries them. It is
	// long enough for the slowest crash loop, since the count of crashes is lost with the move.
	suspectsTTL = time.Hour
)

// Tier is the queue in which a work queue's messages of one priority wait for one delay.
func (s Scheme) Tier(queue string, delay time.Duration, priority uint8) Queue {
	pattern := strings.Replace(s.withDefaults().TierName, "{delay}", span.Format(delay), 1) + queuespec.PrioritySuffix(priority)
	return Queue{Name: queuespec.Fill(pattern, queue), Arguments: queuespec.ReturnAfter(delay, queue)}
}

// DLQ is a work queue's dead-letter queue.
func (s Scheme) DLQ(queue string) Queue {
	return Queue{Name: queuespec.Fill(s.withDefaults().DLQName, queue), Arguments: amqp091.Table{
		"x-queue-type":     "quorum",
		"x-overflow":       "reject-publish", // a policy's max-length must not drop the oldest
		"x-delivery-limit": queuespec.NoDeliveryLimit,
	}}
}

// Suspects is where a work queue's messages wait to run alone, one at a time, after crashes.
func (s Scheme) Suspects(queue string) Queue {
	arguments := queuespec.ReturnAfter(suspectsTTL, queue)
	arguments["x-delivery-limit"] = queuespec.NoDeliveryLimit
	return Queue{Name: queuespec.Fill(s.withDefaults().SuspectsName, queue), Arguments: arguments}
}

// CrashCounter holds the token by which a work queue's subscribers tell crashes from restarts.
// It holds no message of the user's, and a token that nobody takes is dropped.
func (s Scheme) CrashCounter(queue string) Queue {
	return Queue{Name: queuespec.Fill(s.withDefaults().SuspectsName+".crashes", queue), Arguments: amqp091.Table{
		"x-queue-type":  "quorum",
		"x-message-ttl": suspectsTTL.Milliseconds(),
	}}
}

// CatchAll keeps the messages that belong to no known queue, such as a delayed one whose exit
// was deleted. It is the DLQ of a work queue named like the prefix, so the same tools read it.
func (s Scheme) CatchAll() Queue { return s.DLQ(s.withDefaults().Prefix) }

// Plan is what a work queue needs for a policy with these delays, at priority 0 and the
// given ones. It includes the two tiers in which messages are put off and the shared pause
// counter, and not the work queue.
func (s Scheme) Plan(queue string, delays []time.Duration, priorities ...uint8) Plan {
	delays = append([]time.Duration{span.ShortPutOff, span.LongPutOff}, delays...)
	slices.Sort(delays)
	var plan Plan
	for _, priority := range append([]uint8{0}, priorities...) {
		for _, delay := range delays {
			plan.Queues = append(plan.Queues, s.Tier(queue, delay, priority))
		}
	}
	plan.Queues = append(plan.Queues, s.Suspects(queue), s.CrashCounter(queue), s.DLQ(queue), s.PauseCounter())
	return Join(plan)
}
