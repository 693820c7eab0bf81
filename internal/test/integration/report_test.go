package integration

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/millpondtest"
)

func TestTheDefaultLogCountsRetriesAndDuplicatesWhileTheHookHearsEach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var logs logBuffer
		policy := withSteps(time.Hour)
		policy.Dedup.Store = dedup.NewMemoryStore(0)
		pond, err := millpondtest.New(millpond.Config{Default: policy, Logger: logs.logger()})
		require.NoError(t, err)
		defer pond.Close()
		sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
		require.NoError(t, err)
		router := message.NewDefaultRouter(nil)
		router.AddMiddleware(pond.Middleware)
		router.AddConsumerHandler("billing", "orders", sub, func(msg *message.Message) error {
			if msg.UUID == "same" {
				return nil
			}
			return fmt.Errorf("no answer for %s", msg.UUID)
		})
		go func() { _ = router.Run(t.Context()) }()
		<-router.Running()

		for i := range 200 {
			require.NoError(t, pond.Publisher().Publish("orders", message.NewMessage("same", nil), message.NewMessage(fmt.Sprint("order-", i), nil)))
		}
		time.Sleep(time.Minute)

		assert.Len(t, pond.Outcomes(), 400)
		assert.Equal(t, 4, strings.Count(logs.String(), "\n"), logs.String())
		assert.Regexp(t, `INFO msg="millpond: retried" handler=billing queue=orders .* repeats=199\n`, logs.String())
		assert.Regexp(t, `INFO msg="millpond: duplicate" handler=billing queue=orders .* repeats=198\n`, logs.String())
	})
}

func TestCloseWritesTheOutstandingCounts(t *testing.T) {
	t.Parallel()
	var logs logBuffer
	r := testpond.New(t, millpond.Config{Default: withSteps(time.Hour), Logger: logs.logger()})
	r.Handle(1, failAlways)
	r.Send(r.Queue, "a", "b", "c")
	r.Await(delivery.Retried, 3)
	require.NoError(t, r.Close())
	assert.Regexp(t, `msg="millpond: retried" .* repeats=[12]\n`, logs.String())
}
