package deadletter_test

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
)

func TestDedupLetsAnEditThroughOnce(t *testing.T) {
	t.Parallel()
	for name, key := range map[string]dedup.Key{
		"default": {}, "content": dedup.ByContent, "correlation": dedup.ByCorrelationID, "message": dedup.ByMessageID,
		"header": dedup.ByHeader("payment"), "func": dedup.ByFunc(func(*message.Message) string { return "one" }),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := testpond.New(t, millpond.Config{Default: millpond.Policy{
				Retry: retry.Config{Backoff: retry.Steps(10 * time.Millisecond)}, Dedup: dedup.Config{Store: dedup.NewMemoryStore(0), Key: key},
			}})
			var calls testpond.Calls
			r.Handle(1, func(msg *message.Message) error {
				// The second call for "good" is the edit's, whose mark must last through a retry.
				if n := calls.Add(msg); string(msg.Payload) == "bad" || n == 2 {
					return errors.New("declined")
				}
				return nil
			})
			send := func(body string) {
				p := amqp091.Publishing{MessageId: "m", CorrelationId: "c", Headers: amqp091.Table{"payment": "p"}, Body: []byte(body)}
				require.NoError(t, testenv.Channel(t, r.URL).Publish("", r.Queue, false, false, p))
			}
			send("bad")
			r.Await(delivery.Parked, 1)
			send("good")
			r.Await(delivery.Handled, 1)

			client, err := deadletter.Open(deadletter.Config{URL: r.URL})
			require.NoError(t, err)
			defer client.Close()
			source := client.Source(r.Queue)
			original := list(t, source, everything)[0]
			edit := deadletter.Edit{Body: []byte("good")}
			_, err = source.ReplayEdited(t.Context(), original, edit, deadletter.ReplayOptions{})
			require.NoError(t, err)
			r.Await(delivery.Handled, 2)

			// As if a crash had left the original parked, and the command was run again.
			line, err := original.MarshalJSON()
			require.NoError(t, err)
			_, err = source.Import(t.Context(), bytes.NewReader(line), deadletter.ImportOptions{})
			require.NoError(t, err)
			_, err = source.ReplayEdited(t.Context(), original, edit, deadletter.ReplayOptions{})
			require.NoError(t, err)
			r.Await(delivery.Duplicate, 1)
			assert.Len(t, calls.Of("good"), 3)
		})
	}
}

func TestAnEditThatCannotBeDeliveredLeavesTheOriginal(t *testing.T) {
	y := newYard(t)
	y.publish(y.dlq, y.output(amqp091.Delivery{RoutingKey: y.queue + ".listener", Body: []byte("original")}))
	source, edit := y.source(), deadletter.Edit{Body: []byte("edited")}
	original := list(t, source, everything)[0]
	_, err := source.ReplayEdited(t.Context(), original, edit, deadletter.ReplayOptions{})
	require.ErrorIs(t, err, rabbitmq.ErrUnroutable)
	assert.Equal(t, []string{original.ID}, ids(list(t, source, everything)))

	y.declare(y.queue+".listener", nil)
	_, err = source.ReplayEdited(t.Context(), original, edit, deadletter.ReplayOptions{})
	require.NoError(t, err)
	sent := list(t, y.open(deadletter.Config{}).Foreign(y.queue+".listener"), everything)[0]
	assert.Equal(t, []string{"edited", original.ID}, []string{string(sent.Body), sent.EditOf()})
}
