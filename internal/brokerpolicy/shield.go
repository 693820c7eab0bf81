package brokerpolicy

import (
	"math"
	"slices"
	"strings"

	"github.com/millpond-go/millpond/topology"
)

const (
	shieldPrefix = "millpond-shield."
	// High, so that a shield also outranks most of the policies that come after it.
	minShieldPriority = 1000
)

// Shields returns a shield for each kind of queue of these work queues, and for any other
// queues in scope that an ordinary policy harms.
func (s *Survey) Shields(workQueues ...string) (shields []topology.BrokerPolicy) {
	others := slices.DeleteFunc(slices.Clone(s.ordinary), func(p ranked) bool { return strings.HasPrefix(p.Name, shieldPrefix) })
	priority := float64(minShieldPriority)
	if len(others) > 0 {
		priority = max(priority, math.Floor(others[0].Priority)+1)
	}
	for _, g := range s.grouped() {
		if slices.Contains(workQueues, g.workQueue) || s.harmed(g) {
			shields = append(shields, topology.BrokerPolicy{
				Name: shieldPrefix + g.workQueue + "." + g.kind, Pattern: g.pattern, ApplyTo: "queues", Priority: priority,
				Definition: harmlessKeys(others, g),
			})
		}
	}
	return shields
}

func (s *Survey) harmed(g group) bool {
	for _, queue := range g.queues {
		for _, policy := range s.ordinary.candidates(queue.Name) {
			if effects(policy, queue) != nil {
				return true
			}
		}
	}
	return false
}

// harmlessKeys keeps what the group would have without its shield, since only one policy applies
// to a queue. It leaves out every key that can do harm, as the shield covers future queues too.
func harmlessKeys(policies ranking, g group) map[string]any {
	kept := map[string]any{"overflow": "reject-publish"} // as in the arguments; a policy may not be empty
	for _, queue := range g.queues {
		for _, policy := range policies.candidates(queue.Name) {
			for key, value := range policy.Definition {
				if kept[key] == nil && harms[key] == nil && !strings.HasPrefix(key, "dead-letter-") {
					kept[key] = value
				}
			}
		}
	}
	return kept
}
