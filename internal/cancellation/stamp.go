// Package cancellation holds the stored formats by which a delayed message is cancelled.
//
// A delayed message carries a [Stamp], and a store remembers when its key was last cancelled.
// The message is cancelled if that is later than its stamp, so a new publish is not.
package cancellation

import (
	"fmt"
	"time"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/span"
)

// Window is how long a cancellation is remembered: the longest delay, and time for retries and backlogs.
const Window = 400 * span.Day

// Key names the delayed messages of one ID and topic in a store.
func Key(vhost, topic, id string) string { return "cancel:" + digest.Of(nil, vhost, topic, id) }

// Stamp is the value of a delayed message's schedule header. Its times are Unix microseconds.
type Stamp struct {
	Key  string
	Sent int64
	// Follows is the cancellation that the publisher knew of, or zero.
	Follows int64
}

// String is empty for the zero stamp.
func (s Stamp) String() string {
	if s.Key == "" {
		return ""
	}
	return fmt.Sprintf("%s %d %d", s.Key, s.Sent, s.Follows)
}

// NewStamp is never earlier than the cancellation that it follows, whatever the clocks say.
func NewStamp(key string, follows int64) Stamp {
	return Stamp{Key: key, Sent: max(time.Now().UnixMicro(), follows), Follows: follows}
}

// Parse returns the zero stamp for junk, since anyone can write a header.
func Parse(text string) (s Stamp) {
	if text == "" {
		return s
	}
	var id string
	if _, err := fmt.Sscanf(text, "cancel:%32s %d %d", &id, &s.Sent, &s.Follows); err != nil || !digest.IsValid(id) {
		return Stamp{}
	}
	s.Key = "cancel:" + id
	return s
}
