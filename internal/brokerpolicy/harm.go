package brokerpolicy

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/topology"
)

// harms has, for each key that can do harm, what it does to a queue, or "" if nothing. A length
// limit is not among them: with reject-publish, a full queue refuses and the sender keeps the message.
var harms = map[string]func(definition, arguments map[string]any) string{
	"expires": func(_, _ map[string]any) string { return "deletes the queue with its messages" },
	"overflow": func(definition, _ map[string]any) string {
		if definition["overflow"] == "reject-publish" {
			return ""
		}
		return "drops messages when a queue is full or its target is missing"
	},
	"message-ttl": func(definition, arguments map[string]any) string {
		ttl, _ := management.Number(definition, "message-ttl")
		switch delay, waits := management.Number(arguments, "x-message-ttl"); {
		case !waits:
			return "deletes parked messages"
		case ttl < delay && !layout.IsBacklog(time.Duration(delay)*time.Millisecond): // whose TTL is no delay that anyone asked for
			return "cuts delays short"
		}
		return ""
	},
	"delivery-limit": func(definition, arguments map[string]any) string {
		limit, _ := management.Number(definition, "delivery-limit")
		if own, read := management.Number(arguments, "x-delivery-limit"); read && limit >= 0 && limit < own {
			return "removes a message that is read too often"
		}
		return ""
	},
	"dead-letter-routing-key": func(_, arguments map[string]any) string {
		if arguments["x-dead-letter-exchange"] != nil && arguments["x-dead-letter-routing-key"] == nil {
			return "reroutes delayed messages"
		}
		return ""
	},
}

// effects describes each key of policy that harms queue.
func effects(policy topology.BrokerPolicy, queue topology.Queue) (found []string) {
	for _, key := range slices.Sorted(maps.Keys(policy.Definition)) {
		harm := harms[key]
		if harm == nil {
			continue
		}
		if effect := harm(policy.Definition, queue.Arguments); effect != "" {
			value := policy.Definition[key]
			if n, ok := management.Number(policy.Definition, key); ok {
				value = n // not as 3.6e+06
			}
			found = append(found, fmt.Sprintf("%s=%v %s", key, value, effect))
		}
	}
	return found
}
