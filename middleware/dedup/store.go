package dedup

import (
	"context"
	"time"
)

// Store remembers keys. A key is free, claimed by one owner for a lease, or committed for
// a window; when either runs out it is free again. Keys and owners are short ASCII strings.
//
// Each method is atomic, safe to repeat, and returns once its context ends.
// Check an implementation with deduptest.Run.
type Store interface {
	// Claim takes a key that is free, or is owner's already, for the lease.
	Claim(ctx context.Context, key, owner string, lease time.Duration) (State, error)
	// Renew starts owner's lease again. It reports false, and changes nothing, if the key is not owner's.
	Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error)
	// Commit marks the key as handled for the window. The work is done, so it does not matter whose the key is.
	Commit(ctx context.Context, key string, window time.Duration) error
	// Release frees the key if it is owner's.
	Release(ctx context.Context, key, owner string) error
}

// BatchStore is a Store that serves many keys in one round trip. The keys of a call are distinct.
// An error means that any of them may or may not have been changed. With one, the pond's
// subscriber claims for the calls that are about to start, and commits for those that have ended.
type BatchStore interface {
	Store
	ClaimAll(ctx context.Context, keys []string, owner string, lease time.Duration) ([]State, error)
	CommitAll(ctx context.Context, keys []string, window time.Duration) error
	ReleaseAll(ctx context.Context, keys []string, owner string) error
}

// CancelStore is a Store or an Inbox that also remembers which delayed messages are cancelled.
// Their keys are ASCII with no spaces, and are never claimed.
type CancelStore interface {
	// Cancel keeps key until a time in the future, unless it is kept for longer already.
	Cancel(ctx context.Context, key string, until time.Time) error
	// Cancelled returns that time, to the microsecond, for those of the keys that are kept.
	Cancelled(ctx context.Context, keys []string) (map[string]time.Time, error)
}

// State is the answer to a claim.
type State string

// A claim has one of these answers.
const (
	Claimed   State = "claimed"   // the key is the caller's
	InFlight  State = "in flight" // it is another owner's
	Committed State = "committed" // its message was handled
)

// None turns off the dedup that a policy would otherwise inherit.
var None Store = none{}

type none struct{}

func (none) Claim(context.Context, string, string, time.Duration) (State, error) { return Claimed, nil }
func (none) Renew(context.Context, string, string, time.Duration) (bool, error)  { return true, nil }
func (none) Commit(context.Context, string, time.Duration) error                 { return nil }
func (none) Release(context.Context, string, string) error                       { return nil }
