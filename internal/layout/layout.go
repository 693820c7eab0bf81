// Package layout has the queues of a scheme that only Millpond's own packages name: the ladder
// and its exits, and those that hold no message of the user's.
package layout

import (
	"regexp"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/topology"
)

// Scheme is a [topology.Scheme] with all its queues.
type Scheme struct{ topology.Scheme }

// Of returns the whole of a scheme.
func Of(scheme topology.Scheme) Scheme { return Scheme{scheme} }

func (s Scheme) withDefaults() Scheme {
	return Of(topology.Scheme(queuespec.Patterns(s.Scheme).WithDefaults()))
}

// An expiring tier outlives its last message by at least this, less the time between declarations.
const expiryMargin = time.Minute

// ExpiringTier is the tier of an exclusive or auto-delete queue. The broker removes it
// once it has not been declared for its delay and another minute.
func (s Scheme) ExpiringTier(queue string, delay time.Duration, priority uint8) topology.Queue {
	tier := s.Tier(queue, delay, priority)
	tier.Arguments["x-queue-type"] = "classic"
	tier.Arguments["x-expires"] = (delay + expiryMargin).Milliseconds()
	delete(tier.Arguments, "x-dead-letter-strategy")
	return tier
}

// Patterns returns regular expressions, by kind, for the names of every queue that can ever
// serve a work queue: "tiers", "suspects" and "dlq". For the prefix, which stands for the
// shared queues, there is also "ladder". Go and the broker read them alike.
func (s Scheme) Patterns(queue string) map[string]string {
	s = s.withDefaults()
	const delay, priority = `(?:[0-9]+(?:h|m|s|ms))+`, `(?:\.p[0-9]+)?`
	name := regexp.QuoteMeta(queue)
	if len(queue) > queuespec.MaxName-2*queuespec.MaxPattern { // where it is cut depends on the rest of the name
		name = "(?:" + name + "|.*~" + queuespec.NameDigest(queue) + ")"
	}
	expand := strings.NewReplacer(regexp.QuoteMeta("{queue}"), name, regexp.QuoteMeta("{delay}"), delay).Replace
	patterns := map[string]string{
		"tiers":    "^" + expand(regexp.QuoteMeta(s.TierName)) + priority + "$",
		"suspects": "^" + expand(regexp.QuoteMeta(s.SuspectsName)) + "$",
		"dlq":      "^" + expand(regexp.QuoteMeta(s.DLQName)) + "$",
	}
	if queue == s.Prefix {
		patterns["ladder"] = "^" + regexp.QuoteMeta(s.ladderName(""))
	}
	return patterns
}
