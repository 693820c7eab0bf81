package brokerpolicy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/dlclark/regexp2/v2"

	"github.com/millpond-go/millpond/topology"
)

const matchTimeout = time.Second

// The broker passes over a policy that has any of these keys when it chooses one for a quorum queue.
var notForQuorumQueues = []string{
	"max-priority", "queue-mode", "queue-master-locator", "ha-mode", "ha-params", "ha-sync-mode", "ha-promote-on-shutdown",
	"ha-promote-on-failure", "max-age", "stream-max-segment-size-bytes", "initial-cluster-size",
}

// ranking is the policies of one kind that can apply to a quorum queue, the highest priority first.
type ranking []ranked

type ranked struct {
	topology.BrokerPolicy
	// The broker's patterns are PCRE, whose lookaheads are common and beyond package regexp.
	// This is nil for the rare one that regexp2 cannot read either.
	pattern *regexp2.Regexp
}

func rank(policies []topology.BrokerPolicy) (r ranking) {
	for _, policy := range policies {
		if !slices.Contains([]string{"all", "queues", "quorum_queues"}, policy.ApplyTo) ||
			slices.ContainsFunc(notForQuorumQueues, func(key string) bool { return policy.Definition[key] != nil }) {
			continue
		}
		pattern, err := regexp2.Compile(bytewise(policy.Pattern), regexp2.RE2)
		if err != nil || strings.Contains(policy.Pattern, `\Q`) { // which it would take for a Q
			pattern = nil
		} else {
			pattern.MatchTimeout = matchTimeout
		}
		r = append(r, ranked{policy, pattern})
	}
	slices.SortFunc(r, func(a, b ranked) int { return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Name, b.Name)) })
	return r
}

// candidates returns the policy that applies to a queue, or each that may: the broker breaks
// a tie as it likes, and a pattern that cannot be tried may match.
func (r ranking) candidates(queue string) (found []topology.BrokerPolicy) {
	var winner *ranked
	for _, policy := range r {
		if winner != nil && policy.Priority < winner.Priority {
			break
		}
		matches, certain := policy.match(queue)
		if matches || !certain {
			found = append(found, policy.BrokerPolicy)
		}
		if matches {
			winner = &policy
		}
	}
	return found
}

func (r ranked) match(queue string) (matches, certain bool) {
	if r.pattern == nil {
		return false, false
	}
	matches, err := r.pattern.MatchString(bytewise(queue))
	return matches, err == nil
}

// bytewise makes each byte a character, which is how the broker matches.
func bytewise(text string) string {
	runes := make([]rune, len(text))
	for i := range len(text) {
		runes[i] = rune(text[i])
	}
	return string(runes)
}
