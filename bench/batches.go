package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/batch"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/limit/redislimit"
)

func batchJobs() []job {
	rows := work{messages: 100_000, size: 256, concurrency: 4, dedup: true}
	one := rows.with(func(w *work) { w.concurrency = 1 })
	each := rows.with(func(w *work) { w.concurrency, w.messages = 64, 15_000 })
	return []job{
		race("main/batches: rows into Postgres with the inbox", rows.drains("4 batches of 100 at once", ours(viaBatches, inInbox)),
			one.drains("1 batch at a time", ours(viaBatches, inInbox)), each.drains("a transaction for each, 64 handlers", ours(viaPondWriting, inInbox))),
		{"main/rate: three instances at 50/s", sharedRate(50)},
		{"main/rate: three instances at 5,000/s", sharedRate(5000)},
	}
}

// viaBatches writes each batch's rows with one statement in the inbox's transaction.
func viaBatches(s service) {
	handle := s.handle
	s.handle = batch.Handler(batch.Config{Size: 100}, func(ctx context.Context, messages []*message.Message) (err error) {
		must(pgstore.Tx(ctx).Exec(ctx, "INSERT INTO bench_effects SELECT now() FROM generate_series(1, $1::int)", len(messages)))
		for _, msg := range messages {
			err = errors.Join(err, batch.Fail(msg, handle(msg)))
		}
		return err
	})
	viaPond(s)
}

type countedStore struct {
	limit.Store
	calls *atomic.Int64
}

func (s countedStore) Reserve(ctx context.Context, requests []limit.Request) ([]limit.Grant, error) {
	s.calls.Add(1)
	return s.Store.Reserve(ctx, requests)
}

// sharedRate counts the calls of three ponds, with the default burst, in the ten seconds from the first.
func sharedRate(perSecond int) func() {
	return func() {
		const period = 10 * time.Second
		queue, remove := newQueue()
		defer remove()
		fill(queue, newMessages(12*perSecond, 256))
		var mu sync.Mutex
		var starts []time.Time
		var roundTrips atomic.Int64
		for range 3 {
			rdb := direct.newRedis(0)
			defer rdb.Close()
			policy := millpond.Policy{Limit: limit.Config{Rate: limit.Per(perSecond, time.Second), Store: countedStore{redislimit.New(rdb), &roundTrips}}}
			pond, router := must(millpond.New(millpond.Config{AMQP: direct.queueConfig(1), Default: policy})), message.NewDefaultRouter(nil)
			defer pond.Close()
			viaPond(service{pond: pond, router: router, queue: queue, sub: must(pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 16})), handle: func(*message.Message) error {
				mu.Lock()
				defer mu.Unlock()
				starts = append(starts, time.Now())
				return nil
			}})
			run(router)
			defer router.Close()
		}
		time.Sleep(period + time.Second)
		mu.Lock()
		defer mu.Unlock()
		within := func(from int, d time.Duration) int {
			n, _ := slices.BinarySearchFunc(starts[from:], starts[from].Add(d), time.Time.Compare)
			return n
		}
		most := 0
		for i := range starts {
			most = max(most, within(i, time.Second))
		}
		fmt.Printf("  %.1f%% of the rate; at most %d in a second, where %d are allowed; %.3f round trips for each message\n",
			100*float64(within(0, period))/(period.Seconds()*float64(perSecond)), most, perSecond+perSecond/10, float64(roundTrips.Load())/float64(len(starts)))
	}
}
