package deadletter

import (
	"context"
	"errors"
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
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/topology"
)

// ErrInUse means that a queue was not removed, because it holds a message or is in use, or might.
var ErrInUse = errors.New("a queue holds a message or is in use")

// RemoveOptions narrow a removal. With none, all that Millpond made for the work queue goes.
type RemoveOptions struct {
	// Prune removes only the tiers whose delays are not in Keep, from a work queue that may be in use.
	Prune bool
	// Keep are the delays that the queue's policies list, as retry.Config.Tiers gives them.
	Keep []time.Duration
	// DryRun only says what would go. It answers at once, so it may miss a message that has just been held.
	DryRun bool
	// Only, unless it is nil, limits the removal to these queues, such as those of a dry run that someone has agreed to.
	Only []string
}

// Removal is what was removed, or would be.
type Removal struct {
	Queues []string `json:"queues"`
	// Policies are the work queue's shields.
	Policies []string `json:"policies"`
	// Refused says by name why a queue is in the way, as in "holds 3 messages".
	Refused map[string]string `json:"refused"`
}

// Remove deletes the queues and shields that Millpond made for a work queue, but never the work
// queue itself. If that is in use, or any of the queues holds a message, it deletes nothing and
// the error matches [ErrInUse]. A prune then still deletes the other tiers.
//
// Only the management API's statistics show held messages, and they lag. So it needs them, and
// watches the queues for twelve seconds first. Removing a shield needs the policymaker tag.
func (c *Client) Remove(ctx context.Context, queue string, options RemoveOptions) (Removal, error) {
	switch err := queuespec.CheckName(queue); {
	case err != nil:
		return Removal{}, fmt.Errorf("the queue's name is %w", err)
	case queue == c.CatchAll():
		return Removal{}, fmt.Errorf("%q stands for the queues that all services share, and is no work queue", queue)
	case c.management == nil:
		return Removal{}, errHeldUnseen
	}
	r := &remover{client: c, workQueue: queue, options: options, refused: map[string]string{}}
	done := Removal{Queues: []string{}, Policies: []string{}, Refused: r.refused}
	if err := r.plan(ctx); err != nil {
		return done, err
	}
	if options.DryRun && !r.blocked() {
		done.Queues, done.Policies = r.queues, r.shields
	}
	if options.DryRun || r.blocked() {
		return done, r.refusal()
	}
	var err error
	if done.Queues, err = r.deleteQueues(ctx); err != nil || r.blocked() {
		return done, errors.Join(err, r.refusal())
	}
	for _, shield := range r.shields { // last, so that no queue is left without one
		if err := c.management.DeletePolicy(ctx, shield); err != nil && !errors.Is(err, management.ErrNotFound) {
			return done, fmt.Errorf("remove shield %q, which needs a login with the policymaker tag: %w", shield, err)
		}
		done.Policies = append(done.Policies, shield)
	}
	return done, r.refusal()
}

// remover is one call of [Client.Remove].
type remover struct {
	client    *Client
	workQueue string
	options   RemoveOptions

	queues, shields []string // that are still to go
	refused         map[string]string
}

func (r *remover) blocked() bool { return len(r.refused) > 0 && !r.options.Prune }

func (r *remover) refuse(name, why string) {
	r.refused[name] = why
	r.queues = slices.DeleteFunc(slices.Clone(r.queues), func(queue string) bool { return queue == name })
}

func (r *remover) refusal() error {
	var reasons []string
	for _, name := range slices.Sorted(maps.Keys(r.refused)) {
		reasons = append(reasons, fmt.Sprintf("%q %s", name, r.refused[name]))
	}
	if reasons == nil {
		return nil
	}
	return fmt.Errorf("%w: %s", ErrInUse, strings.Join(reasons, "; "))
}

func (r *remover) plan(ctx context.Context) error {
	s, err := r.survey(ctx)
	if err != nil {
		return err
	}
	r.queues, r.shields = r.candidates(s), []string{}
	if !r.options.Prune {
		policies, _, err := r.client.management.Policies(ctx)
		if err != nil {
			return err
		}
		r.shields = brokerpolicy.ShieldsOf(s.Scheme, r.workQueue, policies)
	}
	if _, exists := s.listed[r.workQueue]; !exists && len(r.queues)+len(r.shields)+len(s.tiers[r.workQueue]) == 0 {
		return fmt.Errorf("queue %q %w, and nor does anything that Millpond made for it", r.workQueue, topology.ErrMissing)
	}
	if r.options.Only != nil {
		r.queues = slices.DeleteFunc(r.queues, func(name string) bool { return !slices.Contains(r.options.Only, name) })
	}
	return r.check(ctx, s, false)
}

func (r *remover) survey(ctx context.Context) (*survey, error) {
	s, _, err := r.client.newSurvey(ctx, &r.client.missingQueues)
	if err == nil {
		s.conn, err = r.client.conn(ctx)
	}
	return s, err
}

// candidates are the queues that exist and are to go.
func (r *remover) candidates(s *survey) []string {
	scheme, queue, names := s.Scheme, r.workQueue, []string{}
	keep := append([]time.Duration{span.ShortPutOff, span.LongPutOff}, r.options.Keep...)
	for _, tier := range slices.SortedFunc(slices.Values(s.tiers[queue]), shortestFirst) {
		if !r.options.Prune || !slices.Contains(keep, tier.Delay) {
			names = append(names, scheme.Tier(queue, tier.Delay, tier.Priority).Name)
		}
	}
	if r.options.Prune {
		return names
	}
	var others []topology.Queue
	for _, priority := range s.priorities {
		others = append(others, layout.Of(scheme).Rungs(queue, priority)...)
	}
	if _, exists := s.listed[queue]; !exists { // or the shared rungs may have messages on their way to it
		others = append(others, layout.Of(scheme).Exit(topology.Destination{RoutingKey: queue}), layout.Of(scheme).Exit(topology.Destination{RoutingKey: queue, AllowUnroutable: true}))
	}
	for _, other := range append(others, scheme.Suspects(queue), scheme.CrashCounter(queue), scheme.PauseMarker(queue), scheme.DLQ(queue)) {
		if _, exists := s.listed[other.Name]; exists {
			names = append(names, other.Name)
		}
	}
	return append(names, s.orderQueues(queue)...)
}

// orderQueues leaves out any work queue whose name only looks like one of them, and all that serves it.
func (s *survey) orderQueues(queue string) []string {
	under := func(name, parent string) bool { return name == parent || strings.HasPrefix(name, parent+".") }
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(s.listed)), func(name string) bool { return !under(name, queue+".order") })
	for _, name := range slices.Clone(names) {
		for _, own := range []topology.Queue{s.Scheme.Suspects(name), s.Scheme.DLQ(name)} {
			if _, isWorkQueue := s.listed[own.Name]; isWorkQueue {
				names = slices.DeleteFunc(names, func(other string) bool { return under(other, name) })
			}
		}
	}
	return names
}

// holdsNoMessages tells the queues whose contents are Millpond's own.
func (r *remover) holdsNoMessages(name string) bool {
	scheme := r.client.config.Scheme
	return name == scheme.CrashCounter(r.workQueue).Name || name == scheme.PauseMarker(r.workQueue).Name
}

// check refuses what is in use or holds a message. Once the queues have been watched, each
// has our consumer, and the statistics are known to be recent enough.
func (r *remover) check(ctx context.Context, s *survey, watched bool) error {
	defer s.close()
	queues := r.queues
	refused, err := link.Await(ctx, func() (map[string]string, error) {
		refused := map[string]string{}
		for _, name := range queues {
			if !r.holdsNoMessages(name) {
				refused[name] = whyToKeep(s.depth(ctx, name, byConsuming), s.listed[name], watched)
			}
		}
		if !r.options.Prune {
			refused[r.workQueue] = whyInUse(s.depth(ctx, r.workQueue, byAsking), s.paused(ctx, []string{r.workQueue})[r.workQueue], watched)
		}
		return refused, s.err
	})
	for name, why := range refused {
		if why != "" {
			r.refuse(name, why)
		}
	}
	return err
}

const noCount = "gives no count; see that it has a leader, and that the broker's statistics are on"

func whyInUse(workQueue Depth, paused, watched bool) string {
	switch {
	case workQueue.Unknown && watched: // earlier, the statistics may only lag behind a service that has just stopped
		return noCount
	case workQueue.Consumers > 0:
		return "has consumers"
	case workQueue.Exists && paused:
		return "is paused, so its consumers do not show; resume it or delete it first"
	}
	return ""
}

func whyToKeep(depth Depth, listed management.Queue, watched bool) string {
	messages, ours := depth.Messages+depth.Held, 0
	if watched {
		messages, ours = max(messages, orZero(listed.Messages)), 1
	}
	switch {
	case messages == 1:
		return "holds 1 message"
	case messages > 0:
		return fmt.Sprintf("holds %d messages", messages)
	case depth.Consumers > ours:
		return "has consumers"
	case depth.Unknown, watched && (depth.HeldUnknown || depth.Consumers == 0):
		return noCount
	}
	return ""
}
