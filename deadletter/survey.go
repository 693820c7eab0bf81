package deadletter

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

// rungLabel matches the name of a rung after the ladder's prefix. Its groups are the priority and the mark of an owner.
var rungLabel = regexp.MustCompile(`^[0-9hms]+(?:\.p([0-9]+))?(\.for\.|$)`)

func isOwnRung(label string) bool {
	match := rungLabel.FindStringSubmatch(label)
	return match != nil && match[2] != ""
}

// roundDelays are the tiers that AMQP alone looks for.
var roundDelays, _ = retry.Parse("100ms,200ms,250ms,500ms,1s,2s,3s,4s,5s,8s,10s,15s,16s,20s,30s,32s,45s,1m,2m,3m,4m,5m,8m,10m,15m,20m,30m,45m,1h,2h,3h,4h,6h,8h,12h,24h")

// survey takes names from the management API, and live counts from AMQP.
type survey struct {
	Config
	partial       bool
	missingQueues *missingQueues
	listed        map[string]management.Queue
	harm          *topology.PolicyError
	recounter     recounter
	tiers         map[string][]Tier
	priorities    []uint8 // of the rungs
	stored        map[string]int

	conn *amqp091.Connection
	ch   *amqp091.Channel
	err  error
}

// newSurvey also returns the vhost's queues, if there is a management API. The survey has no connection yet.
func (c *Client) newSurvey(ctx context.Context, missingQueues *missingQueues) (s *survey, all []management.Queue, err error) {
	s = &survey{
		Config: c.config, missingQueues: missingQueues, recounter: c.recounter, partial: c.management == nil,
		listed: map[string]management.Queue{}, tiers: map[string][]Tier{}, priorities: []uint8{0},
	}
	if c.management != nil {
		if all, err = c.management.Queues(ctx); err != nil {
			return nil, nil, err
		}
	}
	for _, q := range all {
		s.listed[q.Name] = q
		if queue, tier, ok := asTier(s.Scheme, q); ok {
			s.tiers[queue] = append(s.tiers[queue], tier)
		}
		label, inLadder := strings.CutPrefix(q.Name, c.CatchAll()+".delay.")
		if match := rungLabel.FindStringSubmatch(label); inLadder && match != nil {
			if priority, _ := strconv.ParseUint(match[1], 10, 8); !slices.Contains(s.priorities, uint8(priority)) {
				s.priorities = append(s.priorities, uint8(priority))
			}
		}
	}
	return s, all, nil
}

func (s *survey) close() {
	if s.ch != nil {
		_ = s.ch.Close()
	}
}

func (s *survey) tiersOf(ctx context.Context, queue string) []Tier {
	candidates := s.tiers[queue]
	if s.partial {
		delays := slices.Concat(retry.Tiers(roundDelays), retry.Config{}.Tiers(), s.Delays)
		slices.Sort(delays)
		for _, delay := range slices.Compact(delays) {
			candidates = append(candidates, Tier{Delay: delay})
		}
	}
	tiers := []Tier{}
	add := func(tier Tier) bool {
		if tier.Depth = s.optional(ctx, s.Scheme.Tier(queue, tier.Delay, tier.Priority).Name, byConsuming); tier.Exists {
			tiers = append(tiers, tier)
		}
		return tier.Exists
	}
	for _, tier := range candidates {
		add(tier)
	}
	for n := 1; s.partial && n <= layout.BacklogQueues; n++ {
		if !add(Tier{Delay: layout.BacklogDelay(n)}) { // they are made in turn
			break
		}
	}
	slices.SortFunc(tiers, shortestFirst)
	return tiers
}

// rungsOf counts a work queue's own rungs.
func (s *survey) rungsOf(ctx context.Context, queue string) []Tier {
	if s.partial && !s.hasExit(ctx, queue) { // one miss in the broker's log, and not one for each rung
		return []Tier{}
	}
	return s.rungs(ctx, queue)
}

// hasExit reports whether anything has gone down the ladder to a work queue.
func (s *survey) hasExit(ctx context.Context, queue string) bool {
	return s.optional(ctx, layout.Of(s.Scheme).Exit(topology.Destination{RoutingKey: queue}).Name, byAsking).Exists
}

// rungs counts those of owner that exist, or the shared ones if that is empty.
func (s *survey) rungs(ctx context.Context, owner string) []Tier {
	rungs := []Tier{}
	for _, priority := range s.priorities {
		for _, rung := range layout.Of(s.Scheme).Rungs(owner, priority) {
			if depth := s.optional(ctx, rung.Name, byAsking); depth.Exists {
				rungs = append(rungs, Tier{Depth: depth, Delay: delayOf(rung), Priority: priority})
			}
		}
	}
	slices.SortFunc(rungs, shortestFirst)
	return rungs
}

func delayOf(rung topology.Queue) time.Duration {
	ttl, _ := management.Number(rung.Arguments, "x-message-ttl")
	return time.Duration(ttl) * time.Millisecond
}

func shortestFirst(a, b Tier) int {
	return cmp.Or(cmp.Compare(a.Delay, b.Delay), cmp.Compare(a.Priority, b.Priority))
}
