package deadletter

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/topology"
)

const maxPage = 1000

// errEnough ends a scan that has what it came for.
var errEnough = errors.New("enough")

// Source is one set of dead letters. Its methods stream, in no dependable order, and end
// after the messages that were there when they began. If its queue does not exist, their
// error matches topology.ErrMissing.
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
// exchange or of Watermill's PoisonQueue. Each is replayed to the queue that its headers name.
func (c *Client) Foreign(name string) *Source {
	return &Source{client: c, dlq: topology.Queue{Name: name}}
}

// Progress is how far a job has come.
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
		_, err := s.run(ctx, job{filter: filter, act: func(matches []Message) ([]int, error) {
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
	if s.store == nil && filter.selectsAll() {
		n, err := s.depth(ctx)
		if filter.Limit > 0 {
			n = min(n, filter.Limit)
		}
		return n, err
	}
	progress, err := s.run(ctx, job{filter: filter})
	return progress.Matched, err
}

// PurgeOptions adjusts [Source.Purge].
type PurgeOptions struct {
	// DryRun only counts.
	DryRun bool
	// OnProgress, if set, is called after each page.
	OnProgress func(Progress)
}

// Purge deletes the matching messages for good.
func (s *Source) Purge(ctx context.Context, filter Filter, options PurgeOptions) (Progress, error) {
	j := job{filter: filter, onProgress: options.OnProgress}
	if !options.DryRun {
		j.removes, j.act = true, func(matches []Message) ([]int, error) { return indexes(matches), nil }
	}
	return s.run(ctx, j)
}

func indexes(messages []Message) []int {
	all := make([]int, len(messages))
	for i := range all {
		all[i] = i
	}
	return all
}

// job is what to do with the messages that match.
type job struct {
	filter     Filter
	maxPage    int
	removes    bool
	onProgress func(Progress)
	// act, if set, returns the indexes of the matches that it is done with.
	act func(matches []Message) (done []int, err error)
}

func (s *Source) run(ctx context.Context, j job) (Progress, error) {
	var progress Progress
	if j.filter.Limit < 0 {
		return progress, fmt.Errorf("the limit is %d; use a positive number, or 0 for none", j.filter.Limit)
	}
	sought := slices.Clone(j.filter.IDs)
	enough := func() bool {
		return (j.filter.Limit > 0 && progress.Matched == j.filter.Limit) || (len(j.filter.IDs) > 0 && len(sought) == 0)
	}
	scan := Scan{Queue: s.owner, IDs: j.filter.IDs, MaxPage: maxPage, Removes: j.removes}
	if j.maxPage > 0 {
		scan.MaxPage = min(j.maxPage, maxPage)
	}
	scan.Visit = func(page []amqp091.Delivery, total int) (remove []int, err error) {
		var matches []Message
		var places, done []int
		for i := 0; i < len(page) && !enough(); i++ {
			progress.Read++
			if m := s.decode(page[i]); j.filter.matches(&m) {
				matches, places = append(matches, m), append(places, i)
				sought = slices.DeleteFunc(sought, func(id string) bool { return id == m.ID })
				progress.Matched++
			}
		}
		if j.act != nil && len(matches) > 0 {
			done, err = j.act(matches)
		}
		for i := 0; j.removes && i < len(done); i++ {
			remove = append(remove, places[done[i]])
		}
		progress.Total, progress.Done = total, progress.Done+len(done)
		if j.onProgress != nil {
			j.onProgress(progress)
		}
		if err == nil && enough() {
			err = errEnough
		}
		return remove, err
	}
	var err error
	if s.store != nil {
		err = s.store.Scan(ctx, scan)
	} else {
		err = s.scanQueue(ctx, scan)
	}
	if errors.Is(err, errEnough) {
		err = nil
	}
	return progress, err
}

func (s *Source) decode(d amqp091.Delivery) Message {
	m := Decode(d)
	if s.owner != "" {
		m.Queue = s.owner
	}
	return m
}
