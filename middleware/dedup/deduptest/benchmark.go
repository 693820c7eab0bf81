package deduptest

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/millpond-go/millpond/middleware/dedup"
)

// Benchmark times the claim and commit of a new key, by one handler and by 256 at once.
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
						key := uuid.NewString()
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
}
