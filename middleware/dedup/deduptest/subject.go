package deduptest

import (
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
)

// subject is a store whose errors fail the test, and whose keys are the test's own.
type subject struct {
	t      *testing.T
	store  dedup.Store
	prefix string
}

func newSubject(t *testing.T, store dedup.Store) subject {
	return subject{t: t, store: store, prefix: uuid.New().String()[:18]}
}

func (s subject) claim(key, owner string, lease time.Duration) dedup.State {
	s.t.Helper()
	state, err := s.store.Claim(s.t.Context(), s.prefix+key, owner, lease)
	require.NoError(s.t, err)
	return state
}

func (s subject) renew(key, owner string, lease time.Duration) bool {
	s.t.Helper()
	held, err := s.store.Renew(s.t.Context(), s.prefix+key, owner, lease)
	require.NoError(s.t, err)
	return held
}

func (s subject) commit(key string, window time.Duration) {
	s.t.Helper()
	require.NoError(s.t, s.store.Commit(s.t.Context(), s.prefix+key, window))
}

func (s subject) release(key, owner string) {
	s.t.Helper()
	require.NoError(s.t, s.store.Release(s.t.Context(), s.prefix+key, owner))
}

func (s subject) awaitClaim(key, owner string) {
	s.t.Helper()
	for start := time.Now(); s.claim(key, owner, long) != dedup.Claimed; time.Sleep(time.Millisecond) {
		require.Less(s.t, time.Since(start), waitLimit, "key %q never expired", key)
	}
}

// outlastShort returns once every short lease and window so far has ended by the store's own clock.
func (s subject) outlastShort() {
	s.t.Helper()
	canary := uuid.New().String()[:8]
	s.claim(canary, "ann", 2*short)
	s.awaitClaim(canary, "bob")
}
