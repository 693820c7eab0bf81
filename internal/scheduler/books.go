package scheduler

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
)

// The names of a queue's records in the order store.
const (
	windowRecord = "window"
	bookRecord   = "key:"
)

type closedBook struct {
	key   *keyState
	until time.Time
}

// load takes the store's records. One that cannot be read counts as lost.
func (q *sequencer) load(records map[string][]byte) {
	q.window, _ = strconv.Atoi(string(records[windowRecord]))
	q.window = min(q.window, math.MaxUint16)
	for name, record := range records {
		key, isBook := strings.CutPrefix(name, bookRecord)
		if !isBook {
			continue
		}
		k, book := q.state(key), ticket.NewBook()
		if err := json.Unmarshal(record, book); err != nil || book.Next == 0 || uint64(len(book.Recent)) > book.Last {
			k.reportLost(fmt.Errorf("its record in the order store cannot be read: %.80q", record))
			q.unsaved[name] = k
			delete(q.keys, key)
			continue
		}
		k.book = book
		if k.moved(later(book.Resume, time.Now())); book.Open() {
			q.blocked[k] = struct{}{}
		} else {
			q.bookClosed(k)
		}
	}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// changed has the book saved. An ack or a copy that depends on it waits for k.saved.
func (k *keyState) changed() {
	k.saved = k.sequencer.markUnsaved(bookRecord+k.key, k)
}

func (q *sequencer) setWindow(window int) (saved chan struct{}) {
	q.window = min(window, math.MaxUint16)
	return q.markUnsaved(windowRecord, nil)
}

func (q *sequencer) markUnsaved(name string, k *keyState) (saved chan struct{}) {
	q.unsaved[name] = k
	wake(q.lease.Load().wake)
	return q.nextSave
}

// takeUnsaved returns what there is to save, and the channel to close once it is saved.
func (q *sequencer) takeUnsaved() (map[string][]byte, chan struct{}) {
	if len(q.unsaved) == 0 {
		return nil, nil
	}
	records, saved := make(map[string][]byte, len(q.unsaved)), q.nextSave
	for name, k := range q.unsaved {
		if k == nil {
			records[name] = []byte(strconv.Itoa(q.window))
		} else if records[name] = nil; k.book != nil {
			records[name], _ = json.Marshal(k.book) // it has nothing that can fail
		}
	}
	q.unsaved, q.nextSave = map[string]*keyState{}, make(chan struct{})
	return records, saved
}

// awaitSaved reports false if the session ends first.
func (h *held) awaitSaved() bool {
	if h.place.saved == nil || isClosed(h.place.saved) {
		return true
	}
	select {
	case <-h.place.saved:
		return true
	case <-h.session.ctx.Done():
		return false
	}
}

func (q *sequencer) bookClosed(k *keyState) {
	delete(q.blocked, k)
	q.closed = append(q.closed, closedBook{k, time.Now().Add(q.LostAfter)})
}

// forgetClosed deletes the books of which no copy can be left.
func (q *sequencer) forgetClosed() {
	now := time.Now()
	for ; len(q.closed) > 0 && now.After(q.closed[0].until); q.closed[0], q.closed = (closedBook{}), q.closed[1:] {
		switch k := q.closed[0].key; {
		case k.book == nil || k.book.Open():
		case now.Before(k.expected.Add(q.LostAfter)) || k.current != nil || len(k.ticketed) > 0:
			q.bookClosed(k)
		default:
			k.book = nil
			k.changed()
			k.giveTurn()
		}
	}
}

// Command carries out an operator's command, and returns once the store has its effect.
func (session *Session) Command(command ticket.Command) (ticket.Answer, error) {
	s := session.scheduler
	var answer ticket.Answer
	var saved chan struct{}
	s.update(func() {
		if s.session != session {
			return
		}
		for key, tickets := range command.GiveUp {
			if k := s.sequencer.keys[key]; k != nil && k.giveUpTickets(tickets) {
				saved = k.saved
			}
		}
		answer = s.sequencer.list(command)
	})
	if saved != nil {
		select {
		case <-saved:
		case <-session.ctx.Done():
		}
	}
	return answer, session.ctx.Err()
}

func (k *keyState) giveUpTickets(tickets []string) (found bool) {
	for _, text := range tickets {
		if t := ticket.Parse(text); k.book.Knows(t) && t.Number >= k.book.Next {
			k.giveUp(t.Number, t.Number)
			found = true
		}
	}
	k.giveTurn()
	return found
}

func (q *sequencer) list(command ticket.Command) ticket.Answer {
	answer := ticket.Answer{Total: len(q.blocked)}
	var chosen []*keyState
	for _, key := range command.Keys {
		if k := q.keys[key]; k != nil && k.book.Open() {
			chosen = append(chosen, k)
		}
	}
	if command.Keys == nil && command.List > 0 {
		chosen = slices.Collect(maps.Keys(q.blocked))
	}
	slices.SortFunc(chosen, func(a, b *keyState) int { return cmp.Or(a.book.Since.Compare(b.book.Since), cmp.Compare(a.key, b.key)) })
	for _, k := range chosen[:min(len(chosen), max(command.List, 0))] {
		b := k.book
		blocked := ticket.Blocked{Key: k.key, Since: b.Since, Error: b.Error, First: b.Ticket(b.Next).String(), Behind: b.Behind() + len(k.fresh), Parked: b.Parked}
		if !b.Parked && time.Now().Before(b.Resume) {
			blocked.Due = b.Resume
		}
		answer.Blocked = append(answer.Blocked, blocked)
	}
	return answer
}

// oldestBlocked is zero if no key is blocked.
func (q *sequencer) oldestBlocked() (oldest time.Time) {
	for k := range q.blocked {
		if oldest.IsZero() || k.book.Since.Before(oldest) {
			oldest = k.book.Since
		}
	}
	return oldest
}
