package dedup_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/deduptest"
)

func TestMemoryStore(t *testing.T) {
	deduptest.Run(t, func(*testing.T) dedup.Store { return dedup.NewMemoryStore(0).(dedup.BatchStore) })
}

func TestAStoreWithNoBatchMethodsConforms(t *testing.T) {
	deduptest.Run(t, func(*testing.T) dedup.Store { return struct{ dedup.Store }{dedup.NewMemoryStore(0)} })
}

func TestAFullMemoryStoreEvictsOldCommitsAndNoClaim(t *testing.T) {
	store := dedup.NewMemoryStore(2)
	claim := func(key, owner string) dedup.State {
		state, err := store.Claim(t.Context(), key, owner, time.Hour)
		require.NoError(t, err)
		return state
	}
	for i := range 5000 {
		claim(fmt.Sprint("live", i), "ann")
		require.NoError(t, store.Commit(t.Context(), fmt.Sprint("done", i), time.Hour))
	}
	require.Equal(t, dedup.InFlight, claim("live0", "bob"))
	require.Equal(t, dedup.Claimed, claim("done4997", "bob"))
	require.Equal(t, dedup.Committed, claim("done4998", "bob"))
}
