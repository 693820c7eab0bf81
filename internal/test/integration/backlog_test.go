package integration

import (
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

// Were the consumer cancelled and its node to die, the queue would keep its messages until that node was back.
func testBacklogConsumer(t *testing.T, broker *testenv.RabbitMQ) {
	const count = 100
	policy := withSteps(10 * time.Second)
	policy.Order = order.Config{Store: order.NewMemoryStore(), Key: order.ByRoutingKey}
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(broker.URL(), "quorum"), Default: policy})
	alarmed := make(chan struct{})
	r.Handle(1, func(msg *message.Message) error {
		if string(msg.Payload) == "0" && retry.Count(msg.Context()) == 0 {
			return errBoom
		}
		<-alarmed
		return nil
	})
	r.Send(r.Queue, numbered(count)...)
	r.Await(delivery.Blocked, count-1)
	broker.Ctl("set_vm_memory_high_watermark", "absolute", "1MB")
	close(alarmed)

	isHeld := func() bool {
		return strings.Contains(broker.Ctl("list_connections", "state"), "blocked") && strings.Contains(broker.Ctl("list_consumers"), "millpond-backlog")
	}
	assert.Eventually(t, isHeld, testpond.Patience, testpond.Tick)
	broker.Ctl("set_vm_memory_high_watermark", "0.6")
	r.Await(delivery.Handled, count)
}

func TestAKeyGoesOnAfterItsBacklogQueueIsPurged(t *testing.T) {
	t.Parallel()
	const inLadder, purged, later = 16, 20, 40
	policy := withSteps(slices.Repeat([]time.Duration{time.Second}, 100)...)
	policy.Order = order.Config{Store: order.NewMemoryStore(), Key: order.ByRoutingKey, LostAfter: 10 * time.Second}
	r := testpond.New(t, millpond.Config{Default: policy})
	var mended atomic.Bool
	r.Handle(1, func(*message.Message) error {
		if !mended.Load() {
			return errBoom
		}
		return nil
	})
	ids, backlog := numbered(inLadder+purged+later), topology.Scheme{}.Tier(r.Queue, layout.BacklogDelay(1), 0).Name
	r.Send(r.Queue, ids[:inLadder+purged]...)
	r.AwaitDepth(backlog, purged)
	_, err := testenv.Channel(t, r.URL).QueuePurge(backlog, false)
	require.NoError(t, err)
	r.Send(r.Queue, ids[inLadder+purged:]...)
	r.AwaitDepth(backlog, later)
	mended.Store(true)

	r.Await(delivery.OrderLost, 1)
	r.Await(delivery.Handled, inLadder+later)
	assert.Len(t, r.Outcomes(delivery.OrderLost), 1)
}
