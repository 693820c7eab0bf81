package deadletter

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/cause"
)

const maxGroups = 10_000

// Cause is the first line of the reason with each ID and number replaced by "#", so that
// failures of one kind read alike. Status codes, error codes and names such as s3 are kept.
func (m Message) Cause() string { return cause.Of(m.Reason) }

// CauseKey is the [Group.Key] of the message's group. It is the same in every run.
func (m Message) CauseKey() string { return shortKey(m.Handler + "\x00" + m.Cause())[:12] }

// Group is the messages that one handler gave up for one cause.
type Group struct {
	// Key selects them in [Filter.Cause].
	Key            string
	Cause, Handler string
	Count          int
	// First and Last are the earliest and the latest time of parking.
	First, Last time.Time
	// SampleID is the ID of one of them.
	SampleID string
}

// Groups counts the matching messages by cause, the largest group first. Causes past the
// first 10,000 share one group with no key. What was read is returned even with an error.
func (s *Source) Groups(ctx context.Context, filter Filter) ([]Group, error) {
	groups := map[string]Group{}
	var failure error
	for m, err := range s.List(ctx, filter) {
		if failure = err; err != nil {
			break
		}
		key := m.CauseKey()
		g, known := groups[key]
		switch {
		case known:
		case len(groups) < maxGroups:
			g = Group{Key: key, Cause: m.Cause(), Handler: m.Handler, SampleID: m.ID}
		default:
			g = groups[""]
			g.Cause, g.SampleID = "other causes", m.ID
		}
		g.Count++
		if g.First.IsZero() || (!m.Parked.IsZero() && m.Parked.Before(g.First)) {
			g.First = m.Parked
		}
		if m.Parked.After(g.Last) {
			g.Last = m.Parked
		}
		groups[g.Key] = g
	}
	return slices.SortedFunc(maps.Values(groups), func(a, b Group) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Key, b.Key))
	}), failure
}
