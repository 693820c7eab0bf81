package console

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/topology"
)

// These bound a snapshot's memory. Its counts cover every message all the same.
const (
	maxRows         = 200_000
	maxGroups       = 10_000
	maxDestinations = 10
	rowBytes        = 300 // roughly
)

// snapshot is what one reading found. It never changes.
type snapshot struct {
	// Began is the time that its filter counted back from, and At is when it was complete.
	Began, At time.Time
	// Partial says that another reader held some of the messages.
	Partial bool

	count  int
	groups []*group // the largest first
	rows   []row    // the oldest first, so that new ones do not move the pages
	// only is the message of a selection of one.
	only *detail
}

// row is what a list shows of a message.
type row struct {
	ID, Name, Reason string
	Retries, Size    int
	At               time.Time // when it was parked, or is due

	group *group
	// identity stays the same when the message is replayed and parked again, as its ID does not.
	identity uint64
}

// group is the messages that one handler gave up for one cause.
type group struct {
	deadletter.Group
	outputs      int
	destinations map[topology.Destination]int
}

var identitySeed = maphash.MakeSeed()

// takeSnapshot reads all the causes of s, and counts what it has found so far.
func (c *Console) takeSnapshot(ctx context.Context, s selection, found *atomic.Int64) (*snapshot, error) {
	snap := &snapshot{Began: time.Now()}
	filter, _ := s.Group("").filter(snap.Began)
	groups := map[string]*group{}
	for m, err := range c.messages(ctx, s, filter) {
		if err != nil {
			snap.Partial = errors.Is(err, deadletter.ErrPartial)
			if snap.Partial || errors.Is(err, topology.ErrMissing) || errors.Is(err, deadletter.ErrNotFound) {
				break
			}
			return nil, err
		}
		snap.count = int(found.Add(1))
		if snap.rows = append(snap.rows, newRow(m, addToGroup(groups, m))); len(snap.rows) > maxRows+maxRows/4 {
			snap.keepOldestRows()
		}
		if len(s.Messages) == 1 {
			snap.only = newDetail(m)
		}
	}
	snap.keepOldestRows()
	snap.groups = slices.SortedFunc(maps.Values(groups), func(a, b *group) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Key, b.Key))
	})
	snap.At = time.Now()
	return snap, nil
}

func newRow(m listedMessage, g *group) row {
	identity := maphash.String(identitySeed, m.UUID)
	if m.UUID == "" {
		identity = maphash.Bytes(identitySeed, m.Body)
	}
	return row{
		ID: m.ID, Name: nameOf(m.Message), Reason: clip(m.Reason), Retries: m.Retries, Size: len(m.Body), At: m.At,
		group: g, identity: identity,
	}
}

func nameOf(m deadletter.Message) string { return cmp.Or(clip(printable(m.UUID)), m.ID) }

func addToGroup(groups map[string]*group, m listedMessage) *group {
	key := m.CauseKey()
	if groups[key] == nil && len(groups) >= maxGroups {
		key = ""
	}
	g := groups[key]
	if g == nil {
		g = &group{Cause: "other causes", destinations: map[topology.Destination]int{}}
		if groups[key] = g; key != "" {
			g.Key, g.Cause, g.Handler = key, m.Cause(), clip(m.Handler)
		}
	}
	if g.Count++; m.Output {
		g.outputs++
	}
	if g.First.IsZero() || (!m.failed.IsZero() && m.failed.Before(g.First)) {
		g.First = m.failed
	}
	g.Last = later(g.Last, m.failed)
	if to, known := m.Destination(); !known || g.destinations[to] > 0 || len(g.destinations) < maxDestinations {
		g.destinations[to]++
	}
	return g
}

func (snap *snapshot) keepOldestRows() {
	slices.SortFunc(snap.rows, func(a, b row) int { return cmp.Or(a.At.Compare(b.At), strings.Compare(a.ID, b.ID)) })
	snap.rows = slices.Delete(snap.rows, min(len(snap.rows), maxRows), len(snap.rows))
}

func (snap *snapshot) bytes() int {
	if snap == nil {
		return 0
	}
	if snap.only != nil {
		return len(snap.only.Body)
	}
	return rowBytes * len(snap.rows)
}

// matches is the part of a snapshot that a selection covers.
type matches struct {
	Count  int
	Groups []*group
	Rows   []row
}

func (snap *snapshot) matching(s selection) matches {
	switch {
	case snap == nil:
		return matches{}
	case s.Cause == "" || len(s.Messages) > 0:
		return matches{snap.count, snap.groups, snap.rows}
	}
	at := slices.IndexFunc(snap.groups, func(g *group) bool { return g.Key == s.Cause })
	if at < 0 {
		return matches{}
	}
	m := matches{Count: snap.groups[at].Count, Groups: snap.groups[at : at+1]}
	for _, r := range snap.rows {
		if r.group == snap.groups[at] {
			m.Rows = append(m.Rows, r)
		}
	}
	return m
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
