package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/topology"
)

// Status is where the messages are.
type Status struct {
	Queues []QueueStatus `json:"queues"`
	// Ladder holds the shared rungs and the exits that are not empty, or gave no count.
	Ladder []Depth `json:"ladder"`
	// CatchAll holds the messages of no known queue; see [Client.CatchAll].
	CatchAll Depth `json:"catch_all"`
	// Partial says that there was no management API. Held messages, priorities, and tiers
	// whose delays are neither round nor in [Config.Delays] are then not seen.
	Partial bool `json:"partial"`
	// Harm is nil unless a broker policy harms these queues or the shared ones. Finding that needs the management API.
	Harm *topology.PolicyError `json:"harm"`
}

// QueueStatus is where one work queue's messages are.
type QueueStatus struct {
	// Depth is the work queue itself.
	Depth
	// Paused says that the queue is paused for every instance; see [Client.Pause].
	Paused bool `json:"paused"`
	// Ordered says that the queue is, or has been, ordered by key. [Client.Order] has its blocked keys.
	Ordered bool `json:"ordered"`
	// Tiers are those that exist, the shortest first.
	Tiers []Tier `json:"tiers"`
	// Rungs are its own rungs of the ladder that exist. They hold the retries whose delay no policy lists.
	Rungs    []Tier `json:"rungs"`
	Suspects Depth  `json:"suspects"`
	DLQ      Depth  `json:"dlq"`
	// Stored is how many are parked in [Config.Store].
	Stored int `json:"stored"`
}

// Depth is what one queue holds.
type Depth struct {
	Name string `json:"name"`
	// Exists tells an empty queue from a missing one.
	Exists bool `json:"exists"`
	// Messages are ready, or waiting out their delay. Those that a consumer has are left
	// out, but for a DLQ's when there is a management API.
	Messages int `json:"messages"`
	// Held are due, but their destination is missing or full. The count is some seconds old.
	Held      int `json:"held"`
	Consumers int `json:"consumers"`
	// Unknown says that the queue gave no count, as when it has no leader. Its zeros then mean nothing.
	Unknown bool `json:"unknown"`
	// HeldUnknown says the same of Held, which needs the management API and the broker's statistics.
	HeldUnknown bool `json:"held_unknown"`
}

// Tier is a queue in which retries wait: a tier, or a rung.
type Tier struct {
	Depth
	Delay    time.Duration `json:"delay_ns"`
	Priority uint8         `json:"priority"`
}

// Delays are the tiers and then the rungs.
func (s QueueStatus) Delays() []Tier { return slices.Concat(s.Tiers, s.Rungs) }

// Waiting is how many messages wait in the tiers and the rungs.
func (s QueueStatus) Waiting() (n int) {
	for _, tier := range s.Delays() {
		n += tier.Messages
	}
	return n
}

// WaitingUnknown reports that a tier or a rung gave no count, so that Waiting may be too low.
func (s QueueStatus) WaitingUnknown() bool {
	return slices.ContainsFunc(s.Delays(), func(tier Tier) bool { return tier.Unknown })
}

// HeldBackUnknown reports that HeldBack may be too low.
func (s QueueStatus) HeldBackUnknown() bool {
	return s.Suspects.HeldUnknown || slices.ContainsFunc(s.Delays(), func(tier Tier) bool { return tier.HeldUnknown })
}

// HeldBack is how many messages are due but cannot return to the work queue.
func (s QueueStatus) HeldBack() int {
	n := s.Suspects.Held
	for _, tier := range s.Delays() {
		n += tier.Held
	}
	return n
}

// Parked is how many messages are in the DLQ and the store together.
func (s QueueStatus) Parked() int { return s.DLQ.Messages + s.Stored }

// Status counts the messages of the given work queues, and takes none. With no names it
// finds every queue that has a tier or a DLQ, which needs the management API ([ErrNoManagement]),
// and those in the store.
//
// It is cheap enough to poll. Without the management API it remembers which tiers and other
// optional queues were missing, so a new one may take up to five minutes to show.
func (c *Client) Status(ctx context.Context, queues ...string) (Status, error) {
	for _, queue := range queues {
		if err := queuespec.CheckName(queue); err != nil {
			return Status{}, fmt.Errorf("the queue's name is %w", err)
		}
	}
	s, all, err := c.newSurvey(ctx, &c.missingQueues)
	if err != nil {
		return Status{}, err
	}
	if s.Store != nil {
		if s.stored, err = s.Store.Counts(ctx); err != nil {
			return Status{}, err
		}
	}
	if len(queues) == 0 {
		if s.partial && s.Store == nil {
			return Status{}, ErrNoManagement
		}
		found := workQueues(s.Scheme, all)
		for queue := range s.stored {
			found[queue] = true
		}
		delete(found, c.CatchAll())
		queues = slices.Sorted(maps.Keys(found))
	}
	if c.management != nil {
		policies, err := brokerpolicy.Read(ctx, c.management.Client, brokerpolicy.Scope{Scheme: s.Scheme, WorkQueues: queues, Existing: all})
		if err != nil {
			return Status{}, err
		}
		s.harm = policies.Harm()
	}
	if s.conn, err = c.conn(ctx); err != nil {
		return Status{}, err
	}
	return link.Await(ctx, func() (Status, error) { return s.run(ctx, queues, c.CatchAll()+".delay.") })
}

func (s *survey) run(ctx context.Context, queues []string, ladderPrefix string) (Status, error) {
	defer s.close()
	status := Status{Partial: s.partial, Harm: s.harm, CatchAll: s.parked(s.optional(ctx, s.Scheme.CatchAll().Name, byConsuming)), Queues: []QueueStatus{}, Ladder: []Depth{}}
	dlq := s.depth
	if s.Store != nil {
		dlq = s.optional
	}
	paused := s.paused(ctx, queues)
	for _, queue := range queues {
		s.err = cmp.Or(s.err, ctx.Err())
		status.Queues = append(status.Queues, QueueStatus{
			Depth: s.depth(ctx, queue, byAsking), Tiers: s.tiersOf(ctx, queue), Rungs: s.rungsOf(ctx, queue), Stored: s.stored[queue], Paused: paused[queue],
			Ordered:  s.isOrdered(ctx, queue),
			Suspects: s.optional(ctx, s.Scheme.Suspects(queue).Name, byAsking), DLQ: s.parked(dlq(ctx, s.Scheme.DLQ(queue).Name, byConsuming)),
		})
	}
	names := slices.Sorted(maps.Keys(s.listed))
	if s.partial && status.CatchAll.Exists { // it is declared with the ladder
		for _, rung := range layout.Of(s.Scheme).Ladder(0).Queues {
			names = append(names, rung.Name)
		}
	}
	for _, name := range names {
		if label, ok := strings.CutPrefix(name, ladderPrefix); ok && !isOwnRung(label) {
			if depth := s.optional(ctx, name, byAsking); depth.Messages+depth.Held > 0 || depth.Unknown {
				status.Ladder = append(status.Ladder, depth)
			}
		}
	}
	return status, s.err
}

// isOrdered does not take another queue that happens to have the name for a command queue, where it can tell.
func (s *survey) isOrdered(ctx context.Context, queue string) bool {
	commands := layout.Of(s.Scheme).OrderCommands(queue)
	if s.partial {
		return s.optional(ctx, commands.Name, byAsking).Exists
	}
	limit, _ := management.Number(s.listed[commands.Name].Arguments, "x-delivery-limit")
	return limit == commands.Arguments["x-delivery-limit"]
}

// parked counts the messages that a reader has in hand too, where it can.
func (s *survey) parked(depth Depth) Depth {
	if depth.Consumers > 0 {
		depth.Messages = max(depth.Messages, orZero(s.listed[depth.Name].Messages))
	}
	return depth
}
