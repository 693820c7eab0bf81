package pgstore_test

import (
	"context"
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

func TestABatchIsOneTransactionAndItsEffectsHappenOnce(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		var handled, duplicates, retried atomic.Int32
		counts := map[delivery.Kind]*atomic.Int32{delivery.Handled: &handled, delivery.Duplicate: &duplicates, delivery.Retried: &retried}
		pond, err := millpondtest.New(millpond.Config{
			Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(10 * time.Millisecond)}, Dedup: dedup.Config{Inbox: f.Inbox}},
			OnOutcome: func(outcome millpond.Outcome) {
				if count := counts[outcome.Kind]; count != nil {
					count.Add(1)
				}
			},
		})
		require.NoError(t, err)
		defer pond.Close()
		sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
		require.NoError(t, err)
		require.NoError(t, sub.SubscribeInitialize("in"))
		for _, from := range []int{0, 90} { // the second hundred begins with resends
			for n := from; n < from+100; n++ {
				require.NoError(t, pond.Publisher().Publish("in", message.NewMessage(strconv.Itoa(n), nil)))
			}
		}

		var cut atomic.Bool
		router := message.NewDefaultRouter(nil)
		router.AddMiddleware(pond.Middleware)
		router.AddConsumerHandler("handler", "in", sub, batch.Handler(batch.Config{Size: 50, Wait: time.Second}, func(ctx context.Context, messages []*message.Message) (failed error) {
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
		}))
		go func() { assert.NoError(t, router.Run(context.Background())) }()
		defer router.Close()

		require.Eventually(t, func() bool { return handled.Load() == 190 && duplicates.Load() == 10 }, patience, poll)
		assert.Equal(t, 190, f.effects())
		assert.EqualValues(t, 2, retried.Load(), "neither neighbours nor a lost connection spend a retry")
		assert.Equal(t, 1, number(t, f.direct, "SELECT count(DISTINCT xmin::text) FROM effects WHERE n < 50 AND n <> 10"))
	})
}
