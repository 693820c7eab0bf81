package integration

import (
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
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
