package scheduler

import (
	"encoding/json"
	"fmt"
	"math"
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

// catchUpFor is time for the copies and redeliveries to arrive that an outage or a pause has held up.
const catchUpFor = 10 * time.Second

type closedBook struct {
	key   *keyState
	until time.Time
}

// load takes the store's records. One that cannot be read counts as lost.
func (q *sequencer) load(records map[string][]byte) {
	q.window, _ = strconv.Atoi(string(records[windowRecord]))
	q.window, q.mayLackBooks = min(q.window, math.MaxUint16), q.window == 0
	for name, record := range records {
		key, isBook := strings.CutPrefix(name, bookRecord)
		if !isBook {
			continue
		}
		k, book := q.state(key), ticket.NewBook()
		if err := json.Unmarshal(record, book); err != nil || !book.Valid() {
			k.reportLost(fmt.Errorf("its record in the order store cannot be read: %.80q", record))
			q.unsaved[name], q.mayLackBooks = k, true
			delete(q.keys, key)
			continue
		}
		for _, in := range book.Backlogs {
			q.enterBacklog(k, in)
		}
		if k.book = book; book.Open() {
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

func (p *place) isSaved() bool {
	return (p.saved == nil || isClosed(p.saved)) && (p.follows == nil || isClosed(p.follows))
}

// awaitSaved reports false if the session ends first.
func (h *held) awaitSaved() bool {
	if h.place.isSaved() {
		return true
	}
	for _, done := range []chan struct{}{h.place.saved, h.place.follows} {
		if done != nil {
			select {
			case <-done:
			case <-h.session.ctx.Done():
			}
		}
	}
	return h.session.ctx.Err() == nil
}

func (q *sequencer) bookClosed(k *keyState) {
	delete(q.blocked, k)
	q.closed = append(q.closed, closedBook{k, time.Now().Add(q.LostAfter)})
}

// forgetClosed deletes the books of which no copy can be left.
func (q *sequencer) forgetClosed() {
	s, now := q.scheduler, time.Now()
	if !s.mayStart() || !s.session.consumed {
		q.heldUp = now
	}
	if now.Sub(q.heldUp) < catchUpFor {
		return
	}
	for ; len(q.closed) > 0 && now.After(q.closed[0].until); q.closed[0], q.closed = (closedBook{}), q.closed[1:] {
		switch k := q.closed[0].key; {
		case k.book == nil || k.book.Open():
		case now.Before(later(k.expected, k.book.KeepUntil).Add(q.LostAfter)) || k.current != nil || len(k.ticketed) > 0:
			q.bookClosed(k)
		default:
			k.book = nil
			k.changed()
			k.giveTurn()
		}
	}
}
