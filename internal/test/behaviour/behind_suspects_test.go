package behaviour

import (
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
)

func TestMessagesThatWaitBehindAnotherAreNoSuspects(t *testing.T) {
	t.Parallel()
	policy := steps(slices.Repeat([]time.Duration{time.Second}, 100)...)
	policy.Order = order.Config{Store: order.NewMemoryStore(), Key: order.ByRoutingKey}
	r := testpond.New(t, millpond.Config{Default: policy})
	r.Handle(4, func(msg *message.Message) error {
		if string(msg.Payload) == "first" && len(r.Outcomes(delivery.Blocked)) < 10 {
			return errBoom
		}
		return nil
	})
	r.Send(r.Queue, "first")
	r.Await(delivery.Retried, 1)
	channel := testenv.Channel(t, r.URL)
	for i := range 10 { // as they arrive after a few crashes or dropped links
		require.NoError(t, channel.Publish("", r.Queue, false, false, amqp091.Publishing{
			Body: []byte{byte(i)}, Headers: amqp091.Table{"millpond-queue": r.Queue, "millpond-suspicions": "2"},
		}))
	}
	r.Await(delivery.Handled, 11)
	require.Equal(t, 0, len(r.Outcomes(delivery.PutOff)), "trips to the suspects queue")
}
