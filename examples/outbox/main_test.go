package main

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// serve runs the example until the test ends.
func serve(t *testing.T, amqpURL, postgresURL string) {
	stopped := make(chan error, 1)
	go func() { stopped <- run(t.Context(), amqpURL, postgresURL) }()
	t.Cleanup(func() { require.NoError(t, <-stopped) })
}

func connect(t *testing.T, postgresURL string) *pgx.Conn {
	conn, err := pgx.Connect(t.Context(), postgresURL)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close(context.Background())) })
	return conn
}

func billed(t *testing.T, conn *pgx.Conn) (bodies []string) {
	require.NoError(t, conn.QueryRow(t.Context(), "SELECT array_agg(body ORDER BY id) FROM invoices").Scan(&bodies))
	return bodies
}

func TestEachOrderIsBilledAndAnnouncedOnce(t *testing.T) {
	t.Parallel()
	amqpURL, postgresURL := testenv.AMQPURL(t), testenv.PostgresURL(t)
	channel := testenv.Channel(t, amqpURL)
	for _, queue := range []string{"orders", "invoices"} {
		_, err := channel.QueueDeclare(queue, true, false, false, false, nil)
		require.NoError(t, err)
	}
	// Postgres refuses a NUL in text, so that order fails after its event was written.
	for _, order := range []string{"tea", "tea", "bad\x00", "milk"} {
		require.NoError(t, channel.Publish("", "orders", false, false, amqp091.Publishing{
			Headers: amqp091.Table{amqp.DefaultMessageUUIDHeaderKey: "id", "correlation_id": "basket"},
			Body:    []byte(order),
		}))
	}

	serve(t, amqpURL, postgresURL)

	// Orders are handled in turn, so any other event would come before the last of these.
	for _, want := range []string{"tea", "milk"} {
		invoice := testenv.Take(t, amqpURL, "invoices")
		require.Equal(t, want, string(invoice.Body))
		require.Contains(t, invoice.Headers, delivery.CauseKey)
	}
	conn := connect(t, postgresURL)
	require.Equal(t, []string{"tea", "milk"}, billed(t, conn))

	t.Run("and a delay in the context survives the outbox", func(t *testing.T) {
		const wait = 2 * time.Second // longer than the forwarder takes to poll
		pond, began := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableQueueConfig(amqpURL)}).Pond, time.Now()
		require.NoError(t, pgx.BeginFunc(t.Context(), conn, func(tx pgx.Tx) error {
			outbox, err := newOutbox(pond, tx)
			require.NoError(t, err)
			return outbox.Publish("invoices", message.NewMessageWithContext(delay.WithContext(t.Context(), delay.For(wait)), "later", nil))
		}))
		require.Contains(t, testenv.Take(t, amqpURL, "invoices").Headers, "millpond-schedule")
		require.GreaterOrEqual(t, time.Since(began), wait)
	})
}

func TestAnEventThatNoQueueTakesIsParkedAndLaterOnesFlow(t *testing.T) {
	t.Parallel()
	amqpURL, postgresURL := testenv.AMQPURL(t), testenv.PostgresURL(t)
	channel := testenv.Channel(t, amqpURL)
	declare := func(queue string) {
		_, err := channel.QueueDeclare(queue, true, false, false, false, nil)
		require.NoError(t, err)
	}
	order := func(item string) {
		require.NoError(t, channel.Publish("", "orders", false, false, amqp091.Publishing{MessageId: item, Body: []byte(item)}))
	}
	declare("orders")
	order("tea")
	serve(t, amqpURL, postgresURL)

	require.Eventually(t, func() bool { return testenv.Depth(t, amqpURL, "millpond.dlq") == 1 }, testpond.Patience, 5*testpond.Tick)
	client, err := deadletter.Open(deadletter.Config{URL: amqpURL})
	require.NoError(t, err)
	defer client.Close()
	source := client.Source(client.CatchAll())
	var parked []deadletter.Message
	for event, err := range source.List(t.Context(), deadletter.Filter{}) {
		require.NoError(t, err)
		parked = append(parked, event)
	}
	require.Len(t, parked, 1)
	require.Equal(t, "invoices", parked[0].Topic)
	require.Contains(t, parked[0].Reason, "NO_ROUTE")

	declare("invoices")
	order("milk")
	require.Equal(t, "milk", string(testenv.Take(t, amqpURL, "invoices").Body))
	_, err = source.Replay(t.Context(), deadletter.Filter{}, deadletter.ReplayOptions{})
	require.NoError(t, err)
	require.Equal(t, "tea", string(testenv.Take(t, amqpURL, "invoices").Body))

	conn := connect(t, postgresURL)
	require.Eventually(t, func() bool {
		var left int
		return conn.QueryRow(t.Context(), "SELECT count(*) FROM watermill_outbox").Scan(&left) == nil && left == 0
	}, testpond.Patience, 5*testpond.Tick, "the outbox never emptied")
	require.Zero(t, testenv.Depth(t, amqpURL, "invoices"))
	require.Zero(t, testenv.Depth(t, amqpURL, "millpond.dlq"))
	require.Equal(t, []string{"tea", "milk"}, billed(t, conn))
}
