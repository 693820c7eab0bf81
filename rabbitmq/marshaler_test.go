package rabbitmq_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
)

func randomValue(r *rand.Rand, depth int) any {
	switch n := r.IntN(12); {
	case n == 0 && depth < 3:
		return randomTable(r, depth+1)
	case n == 1 && depth < 3:
		return []any{randomValue(r, depth+1), randomValue(r, depth+1)}
	}
	values := []any{
		nil, true, int8(r.Int()), uint8(r.Int()), int16(r.Int()), uint16(r.Int()), r.Int32(), r.Uint32(), r.Int64(), r.Float32(), r.NormFloat64(),
		fmt.Sprint("text\xff", r.Int()), []byte{0, byte(r.Int())}, time.Unix(r.Int64N(1<<32), 0), amqp091.Decimal{Scale: uint8(r.IntN(9)), Value: r.Int32()},
	}
	return values[r.IntN(len(values))]
}

func randomTable(r *rand.Rand, depth int) amqp091.Table {
	table := amqp091.Table{}
	for i := range r.IntN(8) {
		table[fmt.Sprint("h", i)] = randomValue(r, depth)
	}
	return table
}

func TestAnyDeliverySurvivesACopyAndTheMarshalersRoundTrip(t *testing.T) {
	r := rand.New(rand.NewPCG(4, 4))
	maybe := func(text string) string { return []string{"", text}[r.IntN(2)] }
	for range 500 {
		first := amqp091.Delivery{
			Headers: randomTable(r, 0), Body: fmt.Append(nil, r.Int()), DeliveryMode: amqp091.Persistent, Priority: uint8(r.IntN(3)),
			ContentType: maybe("a"), ContentEncoding: maybe("b"), CorrelationId: maybe("c"), ReplyTo: maybe("d"), MessageId: maybe("e"),
			Type: maybe("f"), AppId: maybe("g"), Expiration: maybe("100"), UserId: maybe("bob"), Exchange: maybe("events"), RoutingKey: maybe("key"),
		}
		first.Headers[amqp.DefaultMessageUUIDHeaderKey] = "id"
		copied := wire.Copy(first, delivery.Record{Queue: "orders", Retries: 1})
		returned := first
		returned.Headers, returned.Expiration, returned.UserId = copied.Headers, copied.Expiration, copied.UserId
		returned.Headers["x-death"], returned.Exchange, returned.RoutingKey = []any{amqp091.Table{}}, "", "orders"

		msg, err := rabbitmq.Marshaler{}.Unmarshal(returned)
		require.NoError(t, err)
		received, _ := rabbitmq.Received(msg.Context())
		require.Equal(t, first, received)

		forwarded, err := rabbitmq.Marshaler{}.Marshal(msg)
		require.NoError(t, err)
		first.Expiration, first.UserId = "", ""
		require.Equal(t, wire.Publishing(first), forwarded)
	}
}

func TestANewMessageIsWrittenAsTheStockMarshalerWritesIt(t *testing.T) {
	msg := message.NewMessage("id", []byte("body"))
	msg.Metadata.Set("tenant", "acme")
	want, err := amqp.DefaultMarshaler{}.Marshal(msg)
	require.NoError(t, err)

	msg.Metadata.Set("x-death", "as text, this stops dead-lettering on a 3.10 node")
	got, err := rabbitmq.Marshaler{}.Marshal(msg)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}
