package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const (
	maxPage   = 1000
	pageBytes = 16 << 20
)

// errEnough ends a scan that has what it came for.
var errEnough = errors.New("enough")

// task is what to do with the messages that match.
type task struct {
	filter Filter
	// maxMatches, if set, cuts a page short, so that a slow act soon has its work settled.
	maxMatches int
	removes    bool
	onProgress func(Progress)
	// act, if set, returns the indexes of the matches that it is done with.
	act func(matches []Message) (done []int, err error)
}

// pass is one run of a task.
type pass struct {
	task
	read     func(amqp091.Delivery, *Filter) (m Message, matches bool)
	progress Progress
	// Of the filter's IDs, missing have matched nothing. Sought may yet match, as a UUID can twice.
	missing, sought []string
}

func (s *Source) run(ctx context.Context, t task) (Progress, error) {
	if t.filter.Limit < 0 {
		return Progress{}, fmt.Errorf("the limit is %d; use a positive number, or 0 for none", t.filter.Limit)
	}
	p := pass{task: t, read: s.read, missing: slices.Clone(t.filter.IDs), sought: slices.Clone(t.filter.IDs)}
	scan := s.scanQueue
	if s.store != nil {
		scan = s.store.Scan
	}
	if waiting, ok := s.store.(waitingStore); ok {
		p.read = waiting.read
	}
	err := scan(ctx, Scan{Queue: s.owner, IDs: t.filter.IDs, MaxPage: maxPage, MaxBytes: pageBytes, Removes: t.removes, Visit: p.visit})
	switch {
	case errors.Is(err, errEnough):
		err = nil
	case err == nil && len(p.missing) > 0:
		err = fmt.Errorf("%w: %q", ErrNotFound, p.missing)
	}
	return p.progress, err
}

func (s *Source) read(d amqp091.Delivery, filter *Filter) (m Message, matches bool) {
	m = Decode(d)
	m.Queue = cmp.Or(s.owner, m.Queue)
	matches = filter.matches(&m)
	return m, matches
}

func (p *pass) visit(page []amqp091.Delivery, total int) (seen int, remove []int, err error) {
	var matches []Message
	var places, done []int
	for ; seen < len(page) && !p.enough() && (p.maxMatches == 0 || len(matches) < p.maxMatches); seen++ {
		if m, ok := p.match(page[seen]); ok {
			matches, places = append(matches, m), append(places, seen)
		}
	}
	if p.act != nil && len(matches) > 0 {
		done, err = p.act(matches)
	}
	for i := 0; p.removes && i < len(done); i++ {
		remove = append(remove, places[done[i]])
	}
	p.progress.Total, p.progress.Done = total, p.progress.Done+len(done)
	if p.onProgress != nil {
		p.onProgress(p.progress)
	}
	if err == nil && p.enough() {
		err = errEnough
	}
	return seen, remove, err
}

func (p *pass) match(d amqp091.Delivery) (Message, bool) {
	p.progress.Read++
	m, matches := p.read(d, &p.filter)
	if !matches {
		return m, false
	}
	p.progress.Matched++
	p.sought = slices.DeleteFunc(p.sought, func(id string) bool { return isAnyOf(id, m.ID) })
	p.missing = slices.DeleteFunc(p.missing, func(id string) bool { return isAnyOf(id, m.ID, m.UUID) })
	return m, true
}

func (p *pass) enough() bool {
	return (p.filter.Limit > 0 && p.progress.Matched == p.filter.Limit) || (len(p.filter.IDs) > 0 && len(p.sought) == 0)
}
