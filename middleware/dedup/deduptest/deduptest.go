// Package deduptest checks that a [dedup.Store] keeps its contract.
package deduptest

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
)

const (
	long      = time.Hour
	short     = 2 * time.Millisecond
	waitLimit = 30 * time.Second
)

// Run runs the conformance suite, with one call of newStore for each of its subtests. Keys are
// unique to the run, so the stores may share a server. Some stay there for an hour.
//
// A [dedup.BatchStore] is also checked through its batch methods, and a [dedup.CancelStore] through its own.
func Run(t *testing.T, newStore func(t *testing.T) dedup.Store) {
	for _, test := range []struct {
		name string
		run  func(subject)
	}{
		{"a claim shuts out every other owner until it is released", claimIsExclusive},
		{"a repeated claim does not lock out its own owner", claimIsRepeatable},
		{"a committed key stays committed", commitIsFinal},
		{"a stale owner cannot touch its successor's claim", staleOwnerIsPowerless},
		{"a lease and a window last as long as asked, and then end", expiryIsNeverEarly},
		{"one of many racing owners wins each key", raceHasOneWinner},
		{"a cancelled call fails no other", cancellationIsPrivate},
		{"random steps agree with a model", agreesWithModel},
	} {
		t.Run(test.name, func(t *testing.T) {
			test.run(newSubject(t, newStore(t)))
		})
	}
	t.Run("cancellations, if it keeps them", func(t *testing.T) {
		if store, ok := newStore(t).(dedup.CancelStore); ok {
			runCancellations(t, store)
		}
	})
	t.Run("batches, if it serves them", func(t *testing.T) {
		if store, ok := newStore(t).(dedup.BatchStore); ok {
			runBatches(t, store)
		}
	})
}

func claimIsExclusive(s subject) {
	require.Equal(s.t, dedup.Claimed, s.claim("k", "ann", long))
	require.Equal(s.t, dedup.InFlight, s.claim("k", "bob", long))
	require.Equal(s.t, dedup.Claimed, s.claim("K", "bob", long), "keys differ by letter case")
	s.release("k", "ann")
	require.False(s.t, s.renew("k", "ann", long), "a late renewal must not bring a claim back")
	require.Equal(s.t, dedup.Claimed, s.claim("k", "bob", long))
}

func claimIsRepeatable(s subject) {
	require.Equal(s.t, dedup.Claimed, s.claim("k", "ann", long))
	require.Equal(s.t, dedup.Claimed, s.claim("k", "ann", long))
	require.Equal(s.t, dedup.InFlight, s.claim("k", "bob", long))
}

func commitIsFinal(s subject) {
	s.claim("k", "ann", long)
	s.commit("k", long)
	require.False(s.t, s.renew("k", "ann", short))
	s.release("k", "ann")
	s.outlastShort()
	require.Equal(s.t, dedup.Committed, s.claim("k", "ann", long))
	require.Equal(s.t, dedup.Committed, s.claim("k", "bob", long))
}

func staleOwnerIsPowerless(s subject) {
	s.claim("k", "ann", short)
	s.awaitClaim("k", "bob")
	require.False(s.t, s.renew("k", "ann", long))
	s.release("k", "ann")
	require.Equal(s.t, dedup.InFlight, s.claim("k", "cat", long))
	require.True(s.t, s.renew("k", "bob", long))
}

func expiryIsNeverEarly(s subject) {
	const ttl = 100 * time.Millisecond
	for key, set := range map[string]func(key string){
		"claimed":   func(key string) { s.claim(key, "ann", ttl) },
		"renewed":   func(key string) { s.claim(key, "ann", long); s.renew(key, "ann", ttl) },
		"committed": func(key string) { s.claim(key, "ann", long); s.commit(key, ttl) },
	} {
		start := time.Now()
		set(key)
		s.awaitClaim(key, "bob")
		require.Greater(s.t, time.Since(start), ttl-short, key) // a server may count in whole milliseconds
	}
}

func raceHasOneWinner(s subject) {
	var wins [50]atomic.Int32
	var wg sync.WaitGroup
	for owner := range 16 {
		wg.Go(func() {
			for i := range wins {
				k := (i + owner/4*7) % len(wins)
				key := fmt.Sprint(s.prefix, k)
				state, err := s.store.Claim(s.t.Context(), key, fmt.Sprint("owner", owner), long)
				if assert.NoError(s.t, err) && state == dedup.Claimed {
					wins[k].Add(1)
					assert.NoError(s.t, s.store.Commit(s.t.Context(), key, long))
				}
			}
		})
	}
	wg.Wait()
	for k := range wins {
		require.EqualValues(s.t, 1, wins[k].Load(), "winners of key %d", k)
	}
}

func cancellationIsPrivate(s subject) {
	var wg sync.WaitGroup
	for i := range 100 {
		ctx, cancel := context.WithCancel(s.t.Context())
		wg.Go(func() { _, _ = s.store.Claim(ctx, fmt.Sprint(s.prefix, "cancelled", i), "ann", long) })
		wg.Go(func() {
			state, err := s.store.Claim(s.t.Context(), fmt.Sprint(s.prefix, i), "bob", long)
			assert.NoError(s.t, err)
			assert.Equal(s.t, dedup.Claimed, state)
		})
		wg.Go(cancel)
	}
	wg.Wait()
}
