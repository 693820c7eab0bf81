package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

// Status is where the messages are.
type Status struct {
	Queues []QueueStatus `json:"queues"`
	// Ladder holds the shared delay queues and exits that are not empty.
	Ladder []Depth `json:"ladder"`
	// CatchAll holds the messages of no known queue; see [Client.CatchAll].
	CatchAll Depth `json:"catch_all"`
	// Partial says that there was no management API. Held messages, priorities, and tiers
	// whose delays are neither round nor in [Config.Delays] are then not seen.
	Partial bool `json:"partial"`
}

// QueueStatus is where one work queue's messages are.
type QueueStatus struct {
	// Depth is the work queue itself.
	Depth
	// Tiers are those that exist, the shortest first.
	Tiers    []Tier `json:"tiers"`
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
}

// Tier is a queue in which retries wait.
type Tier struct {
	Depth
	Delay    time.Duration `json:"delay_ns"`
	Priority uint8         `json:"priority"`
}

// Waiting is how many messages wait in the tiers.
func (s QueueStatus) Waiting() (n int) {
	for _, tier := range s.Tiers {
		n += tier.Messages
	}
	return n
}

// HeldBack is how many messages are due but cannot return to the work queue.
func (s QueueStatus) HeldBack() int {
	n := s.Suspects.Held
	for _, tier := range s.Tiers {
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
		if err := topology.CheckName(queue); err != nil {
			return Status{}, fmt.Errorf("the queue's name is %w", err)
		}
	}
	s := survey{Config: c.config, misses: &c.misses, partial: c.management == nil, listed: map[string]listed{}, tiers: map[string][]Tier{}}
	var all []listed
	var err error
	if c.management != nil {
		if all, err = c.management.queues(ctx); err != nil {
			return Status{}, err
		}
	}
	for _, q := range all {
		s.listed[q.Name] = q
		if tier, ok := q.asTier(s.Scheme); ok {
			s.tiers[q.Arguments.ReturnTo] = append(s.tiers[q.Arguments.ReturnTo], tier)
		}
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
	if s.conn, err = c.conn(ctx); err != nil {
		return Status{}, err
	}
	return link.Await(ctx, func() (Status, error) { return s.run(ctx, queues, c.CatchAll()+".delay.") })
}

// roundDelays are the tiers that AMQP alone looks for.
var roundDelays, _ = retry.Parse("100ms,200ms,250ms,500ms,1s,2s,3s,4s,5s,8s,10s,15s,16s,20s,30s,32s,45s,1m,2m,3m,4m,5m,8m,10m,15m,20m,30m,45m,1h,2h,3h,4h,6h,8h,12h,24h")

// survey takes names from the management API, and live counts from AMQP.
type survey struct {
	Config
	partial bool
	misses  *misses
	listed  map[string]listed
	tiers   map[string][]Tier
	stored  map[string]int

	conn *amqp091.Connection
	ch   *amqp091.Channel
	err  error
}

func (s *survey) run(ctx context.Context, queues []string, ladderPrefix string) (Status, error) {
	defer func() {
		if s.ch != nil {
			_ = s.ch.Close()
		}
	}()
	status := Status{Partial: s.partial, CatchAll: s.parked(s.optional(s.Scheme.CatchAll().Name)), Queues: []QueueStatus{}, Ladder: []Depth{}}
	dlq := s.depth
	if s.Store != nil {
		dlq = s.optional
	}
	for _, queue := range queues {
		s.err = cmp.Or(s.err, ctx.Err())
		status.Queues = append(status.Queues, QueueStatus{
			Depth: s.depth(queue), Tiers: s.tiersOf(queue), Stored: s.stored[queue],
			Suspects: s.optional(s.Scheme.Suspects(queue).Name), DLQ: s.parked(dlq(s.Scheme.DLQ(queue).Name)),
		})
	}
	names := slices.Sorted(maps.Keys(s.listed))
	if s.partial && status.CatchAll.Exists { // it is declared with the ladder
		for _, rung := range s.Scheme.Ladder(0).Queues {
			names = append(names, rung.Name)
		}
	}
	for _, name := range names {
		if strings.HasPrefix(name, ladderPrefix) {
			if depth := s.optional(name); depth.Messages+depth.Held > 0 {
				status.Ladder = append(status.Ladder, depth)
			}
		}
	}
	return status, s.err
}

func (s *survey) tiersOf(queue string) []Tier {
	candidates := s.tiers[queue]
	if s.partial {
		delays := slices.Concat(retry.Tiers(roundDelays), retry.Config{}.Tiers(), s.Delays)
		slices.Sort(delays)
		for _, delay := range slices.Compact(delays) {
			candidates = append(candidates, Tier{Delay: delay})
		}
	}
	tiers := []Tier{}
	for _, tier := range candidates {
		if tier.Depth = s.optional(s.Scheme.Tier(queue, tier.Delay, tier.Priority).Name); tier.Exists {
			tiers = append(tiers, tier)
		}
	}
	slices.SortFunc(tiers, func(a, b Tier) int { return cmp.Or(cmp.Compare(a.Delay, b.Delay), cmp.Compare(a.Priority, b.Priority)) })
	return tiers
}

// parked counts the messages that a reader has in hand too, where it can.
func (s *survey) parked(depth Depth) Depth {
	if depth.Consumers > 0 {
		depth.Messages = max(depth.Messages, s.listed[depth.Name].Messages)
	}
	return depth
}

// optional is the depth of a queue that may well not exist.
func (s *survey) optional(name string) Depth {
	if s.misses.recent(name) {
		return Depth{Name: name}
	}
	depth := s.depth(name)
	if s.partial && s.err == nil {
		s.misses.note(name, depth.Exists)
	}
	return depth
}

func (s *survey) depth(name string) Depth {
	known, ok := s.listed[name]
	if s.err != nil || (!ok && !s.partial) {
		return Depth{Name: name}
	}
	if s.ch == nil || s.ch.IsClosed() { // as a missing queue leaves it
		if s.ch, s.err = s.conn.Channel(); s.err != nil {
			return Depth{Name: name}
		}
	}
	q, err := inspect(s.ch, name)
	if link.HasCode(err, amqp091.ResourceLocked) { // another connection's exclusive queue
		return Depth{Name: name, Exists: true, Messages: known.Messages}
	}
	if !errors.Is(err, topology.ErrMissing) {
		s.err = err
	}
	return Depth{Name: name, Exists: err == nil, Messages: q.Messages, Held: known.Held, Consumers: q.Consumers}
}

func (q listed) asTier(scheme topology.Scheme) (Tier, bool) {
	delay := time.Duration(q.Arguments.TTL) * time.Millisecond
	if span.Check(delay) != nil || q.Arguments.ReturnTo == "" {
		return Tier{}, false
	}
	suffix, _ := strconv.ParseUint(q.Name[strings.LastIndex(q.Name, "p")+1:], 10, 8)
	for _, priority := range []uint8{0, uint8(suffix)} {
		if scheme.Tier(q.Arguments.ReturnTo, delay, priority).Name == q.Name {
			return Tier{Delay: delay, Priority: priority}, true
		}
	}
	return Tier{}, false
}
