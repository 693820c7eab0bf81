package dedup_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
)

func TestDedupWorksAloneOnGoChannel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		deduplicate, err := dedup.New(dedup.Config{Store: dedup.NewMemoryStore(0)})
		require.NoError(t, err)
		pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
		router, err := message.NewRouter(message.RouterConfig{}, nil)
		require.NoError(t, err)
		router.AddMiddleware(deduplicate)

		var billing, audit atomic.Int32
		router.AddConsumerHandler("billing", "orders", pubSub, func(*message.Message) error {
			if billing.Add(1) == 1 {
				return errBroken
			}
			return nil
		})
		router.AddConsumerHandler("audit", "orders", pubSub, func(*message.Message) error {
			audit.Add(1)
			return nil
		})
		go func() { assert.NoError(t, router.Run(t.Context())) }()
		<-router.Running()

		require.NoError(t, pubSub.Publish("orders", order, order, order))
		time.Sleep(time.Minute)
		require.NoError(t, router.Close())
		require.EqualValues(t, 2, billing.Load(), "one failure and one success")
		require.EqualValues(t, 1, audit.Load())
	})
}
