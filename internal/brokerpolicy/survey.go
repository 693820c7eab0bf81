// Package brokerpolicy finds the broker policies that harm Millpond's queues, and makes the
// shields that keep them off.
//
// It matches the policies itself. The broker reports a queue's policy only once the queue
// exists, and with statistics off not at all.
package brokerpolicy

import (
	"cmp"
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/topology"
)

// Scope says which queues to look at. The ladder and the catch-all are always among them.
type Scope struct {
	Scheme topology.Scheme
	// WorkQueues have their DLQ, suspects queue, put-off tiers and exit looked at, and any tier that exists.
	WorkQueues []string
	// Planned are more of their queues, or of the ladder's, that need not exist yet.
	Planned []topology.Queue
	// Existing is the vhost's queues, if the caller has listed them already.
	Existing []management.Queue
}

// Survey is the policies of a vhost, and the queues that they are judged by.
type Survey struct {
	scope              Scope
	vhost              string
	ordinary, operator ranking
	groups             []group
}

// group is the queues of one kind that serve one work queue. One shield covers them.
type group struct {
	workQueue, kind, pattern string
	queues                   []topology.Queue
}

// Read asks the broker. It lists the queues only if some policy has a key that can do harm.
func Read(ctx context.Context, api *management.Client, scope Scope) (*Survey, error) {
	ordinary, operator, err := api.Policies(ctx)
	if err != nil {
		return nil, err
	}
	s := &Survey{scope: scope, vhost: api.VHost, ordinary: rank(ordinary), operator: rank(operator)}
	if scope.Existing == nil && s.mayHarm() {
		if s.scope.Existing, err = api.Queues(ctx); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// Offline is the survey of a vhost that is taken to have no policies.
func Offline(scope Scope) *Survey { return &Survey{scope: scope} }

func (s *Survey) mayHarm() bool {
	for _, policy := range slices.Concat(s.ordinary, s.operator) {
		for key, value := range policy.Definition {
			if harms[key] != nil && value != "reject-publish" {
				return true
			}
		}
	}
	return false
}

func (s *Survey) shared() string { return cmp.Or(s.scope.Scheme.Prefix, "millpond") }

func (s *Survey) grouped() []group {
	if s.groups != nil {
		return s.groups
	}
	scheme := s.scope.Scheme
	queues := map[string]topology.Queue{}
	add := func(more ...topology.Queue) {
		for _, q := range more {
			queues[q.Name] = q
		}
	}
	for _, q := range s.scope.Existing {
		if q.Type == "quorum" {
			add(topology.Queue{Name: q.Name, Arguments: q.Arguments})
		}
	}
	add(s.scope.Planned...)
	add(layout.Of(scheme).Ladder(0).Queues...)
	for _, name := range s.scope.WorkQueues {
		if name != s.shared() {
			add(scheme.Plan(name, nil).Queues...)
			add(layout.Of(scheme).Exit(topology.Destination{RoutingKey: name}))
		}
	}
	names := slices.Sorted(maps.Keys(queues))
	for _, workQueue := range slices.Compact(slices.Sorted(slices.Values(append([]string{s.shared()}, s.scope.WorkQueues...)))) {
		patterns := layout.Of(scheme).Patterns(workQueue)
		for _, kind := range slices.Sorted(maps.Keys(patterns)) {
			g := group{workQueue: workQueue, kind: kind, pattern: patterns[kind]}
			pattern, err := regexp.Compile(g.pattern)
			if err != nil { // a scheme that is not UTF-8, whose queues the broker refuses
				continue
			}
			for _, name := range names {
				if pattern.MatchString(name) {
					g.queues = append(g.queues, queues[name])
				}
			}
			if g.queues != nil {
				s.groups = append(s.groups, g)
			}
		}
	}
	return s.groups
}

// Harm returns the harmful policies, or nil if there are none.
func (s *Survey) Harm() *topology.PolicyError {
	if !s.mayHarm() {
		return nil
	}
	var found []topology.HarmfulPolicy
	var toShield []string
	note := func(h topology.HarmfulPolicy, queue string, effects []string) {
		i := slices.IndexFunc(found, func(f topology.HarmfulPolicy) bool {
			return f.Name == h.Name && f.Operator == h.Operator && f.WorkQueue == h.WorkQueue
		})
		if i < 0 {
			i, found = len(found), append(found, h)
		}
		found[i].Queues = append(found[i].Queues, queue)
		found[i].Effects = slices.Compact(slices.Sorted(slices.Values(append(effects, found[i].Effects...))))
		if !h.Operator {
			toShield = append(toShield, h.WorkQueue)
		}
	}
	for _, g := range s.grouped() {
		for _, queue := range g.queues {
			for i, policies := range []ranking{s.ordinary, s.operator} {
				for _, policy := range policies.candidates(queue.Name) {
					if effects := effects(policy, queue); effects != nil {
						note(topology.HarmfulPolicy{Name: policy.Name, Operator: i == 1, WorkQueue: g.workQueue}, queue.Name, effects)
					}
				}
			}
		}
	}
	if found == nil {
		return nil
	}
	return &topology.PolicyError{Policies: found, Command: s.command(slices.Compact(toShield))}
}

// command leaves the URLs to the environment, since they hold passwords.
func (s *Survey) command(workQueues []string) string {
	if len(workQueues) == 0 {
		return ""
	}
	scheme := s.scope.Scheme
	words := []string{"millpond", "topology", "apply", "--shield-only"}
	for _, flag := range [][2]string{
		{"--vhost", s.vhost}, {"--tier-name", scheme.TierName}, {"--dlq-name", scheme.DLQName},
		{"--suspects-name", scheme.SuspectsName}, {"--prefix", scheme.Prefix},
	} {
		if flag[1] != "" {
			words = append(words, flag[:]...)
		}
	}
	if slices.ContainsFunc(workQueues, func(name string) bool { return strings.HasPrefix(name, "-") }) {
		words = append(words, "--")
	}
	return shellescape.QuoteCommand(append(words, workQueues...))
}
