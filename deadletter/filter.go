package deadletter

import (
	"slices"
	"strings"
	"time"
)

// Filter selects the messages that meet all its set fields. Its zero value selects every message.
type Filter struct {
	// IDs are values of [Message.ID] or [Message.UUID]. Reading stops once each has been found as an ID.
	// If one matches nothing, the rest are dealt with, and then the error matches [ErrNotFound].
	IDs []string
	// Cause is a [Group.Key].
	Cause string
	// Handler is a handler's exact name.
	Handler string
	// Queue is a work queue's exact name, for a source that several share.
	Queue string
	// Error is text in the reason, in any letter case.
	Error string
	// Since and Until bound the time of parking; Until is not included. A message with no such time meets neither.
	Since, Until time.Time
	// Limit stops reading after this many matches. Zero means no limit.
	Limit int

	confirmed *confirmation
}

type confirmation struct {
	count int
	asOf  time.Time
}

// Confirmed holds a replay or a purge to a count that someone agreed to. The filter that it
// returns selects at most count messages, and none parked after asOf, the time of counting.
// A message with no parking time is held by the count alone.
func (f Filter) Confirmed(count int, asOf time.Time) Filter {
	f.Limit, f.confirmed = count, &confirmation{count, asOf}
	return f
}

func (f *Filter) matches(m *Message) bool {
	switch {
	case len(f.IDs) > 0 && !slices.Contains(f.IDs, m.ID) && (m.UUID == "" || !slices.Contains(f.IDs, m.UUID)),
		f.confirmed != nil && (f.confirmed.count == 0 || m.Parked.After(f.confirmed.asOf)),
		f.Handler != "" && f.Handler != m.Handler,
		f.Queue != "" && f.Queue != m.Queue,
		!f.Since.IsZero() && m.Parked.Before(f.Since),
		!f.Until.IsZero() && (m.Parked.IsZero() || !m.Parked.Before(f.Until)),
		f.Error != "" && !strings.Contains(strings.ToLower(m.Reason), strings.ToLower(f.Error)),
		f.Cause != "" && f.Cause != m.CauseKey():
		return false
	}
	return true
}

// SelectsAll reports whether every message matches, leaving Limit aside.
func (f Filter) SelectsAll() bool {
	return len(f.IDs) == 0 && f.Cause+f.Handler+f.Queue+f.Error == "" && f.Since.IsZero() && f.Until.IsZero() && f.confirmed == nil
}
