package deduptest

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
)

// Benchmark times the claim and commit of a new key, by one handler and by 256 at once.
// A [dedup.BatchStore] is also timed with 256 keys to a call.
func Benchmark(b *testing.B, store dedup.Store) {
	for _, handlers := range []int{1, 256} {
		b.Run(strconv.Itoa(handlers), func(b *testing.B) {
			b.ReportAllocs()
			var started atomic.Int64
			var wg sync.WaitGroup
			for range handlers {
				wg.Go(func() {
					ctx, cancel := context.WithCancel(b.Context())
					defer cancel()
					for started.Add(1) <= int64(b.N) && !b.Failed() {
						key := uuid.New().String()
						_, err := store.Claim(ctx, key, key, time.Minute)
						if err == nil {
							err = store.Commit(ctx, key, time.Minute)
						}
						if err != nil {
							b.Error(err)
						}
					}
				})
			}
			wg.Wait()
		})
	}
	if store, ok := store.(dedup.BatchStore); ok {
		b.Run("batches", func(b *testing.B) { benchmarkBatches(b, store) })
	}
}

func benchmarkBatches(b *testing.B, store dedup.BatchStore) {
	b.ReportAllocs()
	for left := b.N; left > 0; left -= 256 {
		keys := make([]string, min(left, 256))
		for i := range keys {
			keys[i] = uuid.New().String()
		}
		_, err := store.ClaimAll(b.Context(), keys, keys[0], time.Minute)
		require.NoError(b, err)
		require.NoError(b, store.CommitAll(b.Context(), keys, time.Minute))
	}
}
