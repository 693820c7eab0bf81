package topology

import (
	"math"
	"slices"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/span"
)

const (
	// The only limit that is out of reach on every version: -1 drops at once on 3.x.
	noDeliveryLimit = int64(math.MaxInt32)
	// Suspects go back to their queue after this long if no subscriber tries them. It is
	// long enough for the slowest crash loop, since the count of crashes is lost with the move.
	suspectsTTL = time.Hour
	// An expiring tier outlives its last message by at least this, less the time between declarations.
	expiryMargin = time.Minute
)

// Tier is the queue in which a work queue's messages of one priority wait for one delay.
func (s Scheme) Tier(queue string, delay time.Duration, priority uint8) Queue {
	pattern := strings.Replace(s.withDefaults().TierName, "{delay}", span.Format(delay), 1) + prioritySuffix(priority)
	return Queue{Name: fill(pattern, queue), Arguments: returnAfter(delay, queue)}
}

// ExpiringTier is the tier of an exclusive or auto-delete queue. The broker removes it
// once it has not been declared for its delay and another minute.
func (s Scheme) ExpiringTier(queue string, delay time.Duration, priority uint8) Queue {
	tier := s.Tier(queue, delay, priority)
	tier.Arguments["x-queue-type"] = "classic"
	tier.Arguments["x-expires"] = (delay + expiryMargin).Milliseconds()
	delete(tier.Arguments, "x-dead-letter-strategy")
	return tier
}

// DLQ is a work queue's dead-letter queue.
func (s Scheme) DLQ(queue string) Queue {
	return Queue{Name: fill(s.withDefaults().DLQName, queue), Arguments: amqp091.Table{
		"x-queue-type":     "quorum",
		"x-overflow":       "reject-publish", // a policy's max-length must not drop the oldest
		"x-delivery-limit": noDeliveryLimit,
	}}
}

// Suspects is where a work queue's messages wait to run alone, one at a time, after crashes.
func (s Scheme) Suspects(queue string) Queue {
	arguments := returnAfter(suspectsTTL, queue)
	arguments["x-delivery-limit"] = noDeliveryLimit
	return Queue{Name: fill(s.withDefaults().SuspectsName, queue), Arguments: arguments}
}

// CrashCounter holds the token by which a work queue's subscribers tell crashes from restarts.
// It holds no message of the user's, and a token that nobody takes is dropped.
func (s Scheme) CrashCounter(queue string) Queue {
	return Queue{Name: fill(s.withDefaults().SuspectsName+".crashes", queue), Arguments: amqp091.Table{
		"x-queue-type":  "quorum",
		"x-message-ttl": suspectsTTL.Milliseconds(),
	}}
}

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

func returnAfter(delay time.Duration, queue string) amqp091.Table {
	arguments := forwardAfter(delay, "")
	arguments["x-dead-letter-routing-key"] = queue
	return arguments
}

func forwardAfter(delay time.Duration, exchange string) amqp091.Table {
	return amqp091.Table{
		"x-queue-type":           "quorum",
		"x-message-ttl":          delay.Milliseconds(),
		"x-dead-letter-exchange": exchange,
		"x-dead-letter-strategy": "at-least-once",
		"x-overflow":             "reject-publish", // without it the strategy is silently at-most-once
	}
}
