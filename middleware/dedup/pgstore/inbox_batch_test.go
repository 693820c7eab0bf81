package pgstore_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/batch"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
)

// batchPond runs a batch handler with the fixture's inbox, and counts the outcomes.
type batchPond struct{ handled, duplicates, retried atomic.Int32 }

func runBatches(f *fixture, ids []int, handle batch.HandlerFunc) *batchPond {
	t, p := f.t, &batchPond{}
	counts := map[delivery.Kind]*atomic.Int32{delivery.Handled: &p.handled, delivery.Duplicate: &p.duplicates, delivery.Retried: &p.retried}
	pond, err := millpondtest.New(millpond.Config{
		Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(10 * time.Millisecond)}, Dedup: dedup.Config{Inbox: f.Inbox}},
		OnOutcome: func(outcome millpond.Outcome) {
			if count := counts[outcome.Kind]; count != nil {
				count.Add(1)
			}
		},
	})
	require.NoError(t, err)
	t.Cleanup(func() { pond.Close() })
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	require.NoError(t, err)
	require.NoError(t, sub.SubscribeInitialize("in"))
	for _, id := range ids {
		require.NoError(t, pond.Publisher().Publish("in", message.NewMessage(strconv.Itoa(id), nil)))
	}
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("handler", "in", sub, batch.Handler(batch.Config{Size: 50, Wait: time.Second}, handle))
	go func() { assert.NoError(t, router.Run(context.Background())) }()
	t.Cleanup(func() { router.Close() })
	return p
}

func between(from, to int) (ids []int) {
	for ; from < to; from++ {
		ids = append(ids, from)
	}
	return ids
}

func TestABatchIsOneTransactionAndItsEffectsHappenOnce(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		var cut atomic.Bool
		p := runBatches(f, append(between(0, 100), between(90, 190)...), func(ctx context.Context, messages []*message.Message) (failed error) {
			for _, msg := range messages {
				if err := f.inTx(ctx, fmt.Sprintf("INSERT INTO effects VALUES (%s)", msg.UUID)); err != nil {
					return err
				}
				switch first := retry.Count(msg.Context()) == 0; {
				case msg.UUID == "10" && first: // after its write
					failed = batch.Fail(msg, errBroken)
				case msg.UUID == "70" && first:
					return errBroken
				case msg.UUID == "150" && !cut.Swap(true):
					f.proxy.Cut()
				}
			}
			return failed
		})
		require.Eventually(t, func() bool { return p.handled.Load() == 190 && p.duplicates.Load() == 10 }, patience, poll)
		assert.Equal(t, 190, f.effects())
		assert.EqualValues(t, 2, p.retried.Load(), "neither neighbours nor a lost connection spend a retry")
		assert.Equal(t, 1, number(t, f.direct, "SELECT count(DISTINCT xmin::text) FROM effects WHERE n < 50 AND n <> 10"))
	})
}

func TestStatementsThatFailInABrokenTransactionSpendNoRetry(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		var cut atomic.Bool
		p := runBatches(f, between(0, 100), func(ctx context.Context, messages []*message.Message) (failed error) {
			for _, msg := range messages {
				value := msg.UUID
				if value == "10" && retry.Count(msg.Context()) == 0 {
					value = "1/0"
				} else if value == "70" && !cut.Swap(true) {
					f.proxy.Cut()
				}
				failed = errors.Join(failed, batch.Fail(msg, f.inTx(ctx, "INSERT INTO effects VALUES ("+value+")")))
			}
			return failed
		})
		require.Eventually(t, func() bool { return p.handled.Load() == 100 }, patience, poll)
		assert.Equal(t, 100, f.effects())
		assert.EqualValues(t, 1, p.retried.Load())
	})
}
