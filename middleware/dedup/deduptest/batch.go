package deduptest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
)

const maxBatch = 1024

// batchSubject is a subject with batch methods.
type batchSubject struct {
	subject
	batches dedup.BatchStore
}

func runBatches(t *testing.T, store dedup.BatchStore) {
	run := func(name string, test func(batchSubject)) {
		t.Run(name, func(t *testing.T) { test(batchSubject{newSubject(t, store), store}) })
	}
	run("each key gets its own answer, in the caller's order", answersAreInOrder)
	run("every lease and window ends", batchesExpire)
	run("one of many racing batches wins each key", batchRaceHasOneWinner)
}

// keys returns n keys in random order.
func (s batchSubject) keys(n int) []string {
	keys := make([]string, n)
	for i, k := range rand.Perm(n) {
		keys[i] = fmt.Sprint(s.prefix, k)
	}
	return keys
}

func (s batchSubject) claimAll(keys []string, owner string) []dedup.State {
	s.t.Helper()
	states, err := s.batches.ClaimAll(s.t.Context(), keys, owner, long)
	require.NoError(s.t, err)
	return states
}

func answersAreInOrder(s batchSubject) {
	const groups = 4 // the keys are by turns free, ann's, bob's and committed
	ctx, keys := s.t.Context(), s.keys(maxBatch)
	asGiven := slices.Clone(keys)
	var byGroup [groups][]string
	for i, key := range keys {
		byGroup[i%groups] = append(byGroup[i%groups], key)
	}
	s.claimAll(byGroup[1], "ann")
	s.claimAll(byGroup[2], "bob")
	require.NoError(s.t, s.batches.CommitAll(ctx, byGroup[3], long))

	want := slices.Repeat([]dedup.State{dedup.Claimed, dedup.Claimed, dedup.InFlight, dedup.Committed}, maxBatch/groups)
	require.Equal(s.t, want, s.claimAll(keys, "ann"))
	for i, key := range keys[:10*groups] {
		state, err := s.store.Claim(ctx, key, "bob", long)
		require.NoError(s.t, err)
		require.Equal(s.t, [groups]dedup.State{dedup.InFlight, dedup.InFlight, dedup.Claimed, dedup.Committed}[i%groups], state,
			"a single call must see what a batch did")
	}
	require.NoError(s.t, s.batches.ReleaseAll(ctx, keys, "ann"))
	require.Equal(s.t, want, s.claimAll(keys, "cat"), "a release frees the owner's keys and no others")
	require.Equal(s.t, asGiven, keys, "the keys are the caller's, and must not be changed")
}

func batchesExpire(s batchSubject) {
	ctx, keys := s.t.Context(), s.keys(30)
	claimed, committed := keys[:15], keys[15:]
	s.claimAll(keys, "ann")
	_, err := s.batches.ClaimAll(ctx, claimed, "ann", short)
	require.NoError(s.t, err)
	require.NoError(s.t, s.batches.CommitAll(ctx, committed, short))
	s.outlastShort()
	require.Equal(s.t, slices.Repeat([]dedup.State{dedup.Claimed}, len(keys)), s.claimAll(keys, "bob"))
}

func batchRaceHasOneWinner(s batchSubject) {
	const size = 200
	wins := map[string]*atomic.Int32{}
	for _, key := range s.keys(size) {
		wins[key] = new(atomic.Int32)
	}
	var wg sync.WaitGroup
	for owner := range 8 {
		wg.Go(func() {
			for keys := range slices.Chunk(s.keys(size), size/4) {
				states, err := s.batches.ClaimAll(s.t.Context(), keys, fmt.Sprint("owner", owner), long)
				assert.NoError(s.t, err)
				var won []string
				for i, state := range states {
					if state == dedup.Claimed {
						wins[keys[i]].Add(1)
						won = append(won, keys[i])
					}
				}
				if len(won) > 0 {
					assert.NoError(s.t, s.batches.CommitAll(s.t.Context(), won, long))
				}
			}
		})
	}
	wg.Wait()
	for key, n := range wins {
		require.EqualValues(s.t, 1, n.Load(), "winners of key %s", key)
	}
}
