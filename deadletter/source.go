package deadletter

import (
	"context"
	"fmt"
	"iter"

	"github.com/millpond-go/millpond/topology"
)

// Source is one set of dead letters. Its methods stream, in no dependable order, and end
// after the messages that were there when they began. If its queue does not exist, their
// error matches topology.ErrMissing, and if it does not answer, [ErrStalled].
type Source struct {
	client *Client
	// owner is the work queue of every message here, or empty where each names its own.
	owner string
	// The messages are in store if that is set, and else in dlq.
	store Store
	dlq   topology.Queue
}

// Source returns a work queue's dead letters: those in [Config.Store] if there is one, else those in its DLQ.
func (c *Client) Source(queue string) *Source {
	if queue == c.CatchAll() {
		return &Source{client: c, dlq: c.config.Scheme.CatchAll()}
	}
	return &Source{client: c, owner: queue, store: c.config.Store, dlq: c.config.Scheme.DLQ(queue)}
}

// Foreign returns the messages in any queue, such as the target of your own dead-letter
// exchange or of Watermill's PoisonQueue, or an error queue of MassTransit, NServiceBus or Spring.
// Each is replayed to the queue that its headers say failed it.
func (c *Client) Foreign(name string) *Source {
	return &Source{client: c, dlq: topology.Queue{Name: name}}
}

// Progress is how far an operation has come.
type Progress struct {
	// Total is how many messages there are to read, and Read how many have been.
	Total, Read int
	// Matched is how many met the filter, and Done how many of those were dealt with.
	Matched, Done int
}

// List yields the matching messages, and then any error. No one else can read a queue until the loop ends.
func (s *Source) List(ctx context.Context, filter Filter) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		stopped := false
		_, err := s.run(ctx, task{filter: filter, act: func(matches []Message) ([]int, error) {
			for _, m := range matches {
				if stopped = !yield(m, nil); stopped {
					return nil, errEnough
				}
			}
			return nil, nil
		}})
		if err != nil && !stopped {
			yield(Message{}, err)
		}
	}
}

// Get returns the first message with an ID or UUID, or an error that matches [ErrNotFound].
func (s *Source) Get(ctx context.Context, id string) (Message, error) {
	for m, err := range s.List(ctx, Filter{IDs: []string{id}, Limit: 1}) {
		return m, err
	}
	return Message{}, fmt.Errorf("%w: %q", ErrNotFound, id)
}

// Count returns how many messages match. With no filter it reads none of a queue's.
func (s *Source) Count(ctx context.Context, filter Filter) (int, error) {
	if s.store == nil && filter.SelectsAll() {
		n, err := s.depth(ctx)
		if filter.Limit > 0 {
			n = min(n, filter.Limit)
		}
		return n, err
	}
	progress, err := s.run(ctx, task{filter: filter})
	return progress.Matched, err
}

// PurgeOptions adjusts [Source.Purge].
type PurgeOptions struct {
	// DryRun only counts.
	DryRun bool
	// OnProgress, if set, is called after each page.
	OnProgress func(Progress)
}

// Purge deletes the matching messages for good. One that has a place in its key's order gives it up.
func (s *Source) Purge(ctx context.Context, filter Filter, options PurgeOptions) (Progress, error) {
	t := task{filter: filter, onProgress: options.OnProgress}
	if !options.DryRun {
		t.removes, t.act = true, func(matches []Message) ([]int, error) {
			if err := s.client.giveUpPlaces(ctx, matches); err != nil {
				return nil, err
			}
			return indexes(matches), nil
		}
	}
	return s.run(ctx, t)
}

func indexes(messages []Message) []int {
	all := make([]int, len(messages))
	for i := range all {
		all[i] = i
	}
	return all
}
