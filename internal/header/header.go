// Package header names the headers of a record, and bounds their texts. They are a stored
// format, which docs/formats.md lists.
package header

import "strings"

// The record's headers.
const (
	Queue       = "millpond-queue"
	Retries     = "millpond-retries"
	FirstFailed = "millpond-first-failed"
	LastFailed  = "millpond-last-failed"
	History     = "millpond-history"
	Due         = "millpond-due"
	PutOffs     = "millpond-put-offs"
	Suspicions  = "millpond-suspicions"
	GivenUp     = "millpond-given-up"
	Parked      = "millpond-parked"
	Replayed    = "millpond-replayed"
	Schedule    = "millpond-schedule"
	OrderKey    = "millpond-order-key"
	Ticket      = "millpond-ticket"
)

// Origin starts the names of the origin stamp's headers.
const Origin = "millpond-cause"

// The bounds of a record's history.
const (
	MaxHistory     = 5
	MaxHistoryText = 200
)

// IsBookkeeping reports whether a header is one that Millpond writes on a copy and
// hides from handlers. The origin stamp's are not: they are part of the message.
func IsBookkeeping(name string) bool {
	return strings.HasPrefix(name, "millpond-") && !strings.HasPrefix(name, Origin)
}

// Clip returns valid UTF-8 of at most limit bytes.
func Clip(text string, limit int) string {
	const ellipsis = "…"
	text = strings.ToValidUTF8(text[:min(len(text), limit+1)], "\uFFFD")
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit-len(ellipsis)], "") + ellipsis
}
