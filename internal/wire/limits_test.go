package wire_test

import (
	"fmt"
	"slices"
	"sort"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/wire"
)

const frameSize = 128 << 10

func withHeader(name string, value any) amqp091.Publishing {
	return amqp091.Publishing{Headers: amqp091.Table{name: value}}
}

// The limits are the broker's and the client's, so the largest that passes must really arrive.
func TestTheLargestMessageThatPassesCanBeDelivered(t *testing.T) {
	t.Parallel()
	ch := testenv.Channel(t, testenv.AMQPURL(t))
	queue := testenv.Name(t)
	_, err := ch.QueueDeclare(queue, true, false, false, false, amqp091.Table{"x-queue-type": "quorum"})
	require.NoError(t, err)
	deliveries, err := ch.Consume(queue, "", false, false, false, false, nil)
	require.NoError(t, err)
	receive := func() amqp091.Delivery {
		select {
		case d := <-deliveries:
			return d
		case <-time.After(30 * time.Second):
			return amqp091.Delivery{}
		}
	}
	everyType := []any{nil, true, int8(1), uint8(1), int16(1), uint16(1), int32(1), uint32(1), int64(1), float32(1), 1.0, time.Unix(1, 0), []byte{1}}

	for name, ofSize := range map[string]func(n int) amqp091.Publishing{
		"name":     func(n int) amqp091.Publishing { return withHeader(strings.Repeat("n", n), "") },
		"elements": func(n int) amqp091.Publishing { return withHeader("h", make([]any, n)) },
		"bytes": func(n int) amqp091.Publishing {
			p := wire.Bare(published())
			p.Headers = amqp091.Table{"h": strings.Repeat("v", n), "typed": slices.Repeat(everyType, 200)}
			return p
		},
		"nesting": func(n int) amqp091.Publishing {
			var value any
			for range n {
				value = []any{value}
			}
			return withHeader("h", value)
		},
	} {
		refused := sort.Search(frameSize, func(n int) bool { return wire.Check(ofSize(n), wire.ParkedBudget(frameSize)) != nil })
		largest := ofSize(refused - 1)
		require.NoError(t, ch.Publish("", queue, false, false, largest), name)
		require.NoError(t, receive().Nack(false, true), name) // a redelivery has the broker's count too
		d := receive()
		require.NoError(t, d.Ack(false), name)
		for key, value := range largest.Headers {
			assert.True(t, assert.ObjectsAreEqual(value, d.Headers[key]), name)
		}
	}
}

func TestOnlyWhatIsTooLargeMatchesErrTooLarge(t *testing.T) {
	budget := wire.NewBudget(frameSize)
	many := amqp091.Table{}
	for i := range 8129 {
		many[fmt.Sprint(i)] = nil
	}
	for _, p := range []amqp091.Publishing{withHeader("h", make([]byte, budget)), withHeader("h", make([]any, 8193)), {Headers: many}} {
		assert.ErrorIs(t, wire.Check(p, budget), scheduler.ErrTooLarge)
	}
	for cause, p := range map[string]amqp091.Publishing{
		`header "h": AMQP has no type for a uint64`: withHeader("h", []any{amqp091.Table{"inner": uint64(1)}}),
		"header BCC is reserved":                    withHeader("BCC", "audit"),
		"property reply_to is 256 bytes":            {ReplyTo: strings.Repeat("r", 256)},
		`property expiration is "-1"`:               {Expiration: "-1"},
	} {
		err := wire.Check(p, budget)
		assert.ErrorContains(t, err, cause)
		assert.NotErrorIs(t, err, scheduler.ErrTooLarge)
	}
}
